import pytest

from support import skip_policy

SKIPPED = {
    "marker": "@pytest.mark.skipif(True, reason='no sandbox')\ndef test_a(): pass",
    "call": "def test_a(): pytest.skip('no sandbox')",
    "module": "pytest.skip('no sandbox', allow_module_level=True)",
}


@pytest.mark.parametrize("kind", SKIPPED)
def test_a_skip_fails_the_run_and_prints_its_reason(pytester, kind):
    pytester.makepyfile(f"import pytest\n{SKIPPED[kind]}")
    run = pytester.runpytest_inprocess("--fail-on-skip", plugins=[skip_policy])
    assert run.ret != 0 and "no sandbox" in run.stdout.str()


def test_a_gpu_test_may_skip(pytester):
    pytester.makeini("[pytest]\nmarkers = gpu")
    pytester.makepyfile(f"import pytest\n@pytest.mark.gpu\n{SKIPPED['call']}")
    pytester.runpytest_inprocess("--fail-on-skip", plugins=[skip_policy]).assert_outcomes(skipped=1)
