"""`Regression` against statsmodels on the pooled rows, and its errors for unfittable models."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from researcher import Regression, StudyError
from support.patients import make_patients, run_plan

FEATURES = ["age", "dose", "pressure", "ward"]


def assert_matches_statsmodels(result, fit):
    table, interval = result.table.loc[fit.params.index], fit.conf_int()
    assert len(result.table) == len(fit.params)
    expected = np.column_stack([fit.params, fit.bse, fit.pvalues, interval[0], interval[1]])
    np.testing.assert_allclose(table, expected, rtol=1e-6, atol=1e-300)
    assert list(table) == ["coef", "std_err", "p_value", "low", "high"]
    assert result.metrics["rows"] == fit.nobs


@pytest.mark.parametrize(
    ("target", "family"), [("cost", "gaussian"), ("ill", "binomial"), ("visits", "poisson")]
)
def test_estimates_match_statsmodels(federation, target, family):
    rows = make_patients().sort_values("ward")  # so that sites lack levels
    rows["pressure"] = rows["pressure"].mask(rows["dose"] > 4) * 1000
    formula = f"{target} ~ {' + '.join(FEATURES)}"
    if family == "gaussian":
        fit = smf.ols(formula, rows).fit()
    else:
        fit = smf.glm(formula, rows, family=getattr(sm.families, family.title())()).fit(tol=1e-13)
    result = run_plan(federation, Regression(target=target, features=FEATURES, family=family), rows)
    assert_matches_statsmodels(result, fit)
    assert "Levels are compared with ward = north." in repr(result)
    assert result.metrics["rows_left_out"] == (rows["dose"] > 4).sum()


def test_poisson_with_exposure_and_steep_slope_matches_statsmodels(federation):
    rows = make_patients()
    rng = np.random.default_rng(0)
    rows["events"] = rng.poisson(rows["age"] * np.exp(0.6 * rows["dose"] - 4))
    fit = smf.glm("events ~ dose", rows, family=sm.families.Poisson(), exposure=rows["age"])
    plan = Regression("events", ["dose"], "poisson", exposure="age")
    assert_matches_statsmodels(run_plan(federation, plan, rows), fit.fit(tol=1e-13))


def test_family_is_inferred_from_target(federation):
    rows = make_patients().assign(state=lambda rows: np.where(rows["ill"], "sick", "healthy"))
    fit = smf.logit("ill ~ age", rows).fit(disp=False)
    assert_matches_statsmodels(
        result := run_plan(federation, Regression("state", ["age"]), rows), fit
    )
    assert "The event is state = sick." in repr(result)
    assert_matches_statsmodels(
        run_plan(federation, Regression("cost", []), rows), smf.ols("cost ~ 1", rows).fit()
    )


@pytest.mark.parametrize(
    ("expression", "pattern"),
    [
        (
            "age * 12 + pressure",
            "'extra' is collinear with 'Intercept'|'extra' is collinear with 'age'",
        ),
        ("age * 0 + 3", "'extra' is the same in every row"),
        ("ill * 2 + dose / 1000", "Separation: 'extra' can"),
        ("1 * (ill == 1 and dose > 2)", "Separation: 'extra' can"),
    ],
)
def test_separation_and_collinearity_errors_name_the_term(federation, expression, pattern):
    rows = make_patients()
    rows["extra"] = rows.eval(expression, engine="python")
    with pytest.raises(StudyError, match=pattern):
        run_plan(federation, Regression("ill", [*FEATURES, "extra"]), rows)


def test_level_without_events_is_reported_as_separation(federation):
    rows = make_patients()
    rows.loc[rows["ward"] == "south", "visits"] = 0
    with pytest.raises(StudyError, match=r"Separation: 'ward\[T.south\]' can"):
        run_plan(federation, Regression("visits", FEATURES, "poisson"), rows)
