"""What researchers really write runs in a confined worker, unchanged."""

import pytest

import researcher
from datasite import Contribution
from support.workers import (
    build_job_source,
    get_fork_server,
    get_outcome_name,
    run_job,
    start_worker,
)

ORDINARY = {
    "a DataLoader with workers": """
        from torch.utils.data import DataLoader, TensorDataset
        rows = TensorDataset(torch.arange(40))
        loader = DataLoader(
            rows, 8, shuffle=True, num_workers=2, persistent_workers=True, prefetch_factor=4,
            timeout=30,
        )
        for epoch in range(2):
            assert sorted(torch.cat([batch for (batch,) in loader]).tolist()) == list(range(40))
        assert loader.num_workers == 2
    """,
    "training": """
        from torch import nn
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(2))
        images, labels = torch.randn(40, 1, 16, 16), torch.tensor(data["y"].to_numpy())
        model(images)
        optimiser, losses = torch.optim.AdamW(model.parameters()), []
        for _ in range(10):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(torch.compile(model)(images), labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0]
        nn.LSTM(4, 4)(torch.randn(3, 2, 4))[0].sum().backward()
        nn.TransformerEncoderLayer(8, 2, 16)(torch.randn(3, 2, 8)).sum().backward()
        slopes = torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(3))
        assert slopes.tolist() == [1, 1, 1]
    """,
    "large matrices on every core": """
        assert (torch.ones(600, 600) @ torch.ones(600, 600)).mean() == 600
        assert (np.ones((600, 600)) @ np.ones((600, 600))).mean() == 600
    """,
    "saving and loading": """
        import joblib, tempfile
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"w": torch.ones(3)}, f"{folder}/model.pt")
            mapped = torch.load(f"{folder}/model.pt", mmap=True)
        time.sleep(0.3)
        assert mapped["w"].sum() == 3
        np.savez_compressed("a.npz", a=np.ones(3))
        assert np.load("a.npz")["a"].sum() == 3
        np.memmap("b.bin", "f4", "w+", shape=5)[:] = 2
        assert np.fromfile("b.bin", "f4").sum() == 10
        joblib.dump([1], "c.joblib")
        assert joblib.load("c.joblib") == [1]
    """,
    "files in its own folder": """
        import pathlib, shutil, sqlite3, tempfile
        with tempfile.TemporaryFile() as nameless, tempfile.NamedTemporaryFile() as named:
            assert nameless.write(b"1") == named.write(b"1") == 1
        os.makedirs("a/b")
        pathlib.Path("a/b/one").touch()
        shutil.copy("a/b/one", "two")
        shutil.copytree("a", "c")
        shutil.move("two", "c/b/two")
        shutil.rmtree("a")
        assert sorted(os.listdir(pathlib.Path.home() / "c/b")) == ["one", "two"]
        data.to_sql("rows", database := sqlite3.connect("rows.db"))
        assert database.execute("select count(*) from rows").fetchone() == (40,)
    """,
    "pandas": """
        noon = pd.Timestamp("2024-07-01 12:00", tz="UTC")
        assert pd.Series([noon]).dt.tz_convert("Europe/Zurich").dt.hour[0] == 14
        assert data.groupby(data["ward"].str.upper())["y"].sum().to_dict()["EAST"] == 10
        assert len(pd.get_dummies(data).query("x > 0")) == 20
        for kind in ("parquet", "csv", "excel"):
            getattr(data, f"to_{kind}")(name := f"rows.{kind.replace('excel', 'xlsx')}")
            assert getattr(pd, f"read_{kind}")(name)["y"].sum() == 20
    """,
    "scikit-learn with n_jobs": """
        from sklearn.cluster import KMeans
        from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score
        x, y = data[["x"]], data["y"]
        assert RandomForestClassifier(5, n_jobs=-1).fit(x, y).score(x, y) > 0.8
        assert HistGradientBoostingClassifier(max_iter=3).fit(x, y).score(x, y) == 1
        assert cross_val_score(LogisticRegression(), x, y, cv=2, n_jobs=2).mean() > 0.6
        assert len(set(KMeans(2).fit_predict(x))) == 2
    """,
    "joblib": """
        from joblib import Memory, Parallel, delayed
        for backend in (None, "loky", "threading", "multiprocessing"):
            assert Parallel(2, backend)(delayed(abs)(-n) for n in range(3)) == [0, 1, 2]
        assert Memory("cache", verbose=0).cache(np.square)(3) == 9
    """,
    "scipy": """
        from scipy import fft, optimize, spatial, stats
        assert abs(optimize.minimize(lambda v: (v[0] - 3) ** 2, [0]).x[0] - 3) < 1e-4
        assert stats.norm.cdf(0) == 0.5
        assert fft.fft2(np.ones((64, 64)), workers=2)[0, 0] == 4096
        assert spatial.KDTree([[0], [5]]).query([[4]], workers=2)[1] == [1]
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(32) as pool:
            assert sum(pool.map(lambda n: time.sleep(0.01) or n, range(64))) == 2016
        from multiprocessing.pool import ThreadPool
        with ThreadPool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    """,
    "a plot": """
        import matplotlib.pyplot as plt
        plt.hist(data["x"])
        plt.savefig("x.png")
        assert open("x.png", "rb").read(4) == b"\\x89PNG"
    """,
    "progress bars and the standard library": """
        import getpass, logging, mimetypes, platform, secrets, uuid
        from tqdm.auto import tqdm
        assert sum(tqdm(range(4))) == 6
        logging.warning("%s %s %s", platform.platform(), getpass.getuser(), uuid.uuid4())
        assert mimetypes.guess_type("a.csv")[0] == "text/csv"
        assert os.cpu_count() and secrets.token_bytes()
    """,
    "silencing its own output": """
        with open(os.devnull, "w") as sys.stdout:
            print("unseen")
    """,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_runs_unchanged(federation, name):
    outcome = run_job(get_fork_server(federation), build_job_source(ORDINARY[name]))
    assert get_outcome_name(outcome) == "ok", outcome.output
    assert "Traceback" not in outcome.output


def test_a_small_job_fits_a_small_memory_limit(federation):
    body = "\n".join(build_job_source(ORDINARY[n]) + "job(data)" for n in ("pandas", "training"))
    outcome = run_job(
        get_fork_server(federation), build_job_source(body), job_memory_gb=0.4, job_threads=2
    )
    assert get_outcome_name(outcome) == "ok", outcome.output


def test_torch_and_scikit_learn_use_the_threads_that_the_owner_allows(federation):
    body = """
        from sklearn.utils._openmp_helpers import _openmp_effective_n_threads as threads
        print(torch.get_num_threads(), threads())
    """
    assert (
        run_job(get_fork_server(federation), build_job_source(body), job_threads=2).output
        == "2 2\n"
    )


def test_output_arrives_by_whichever_stream_it_was_written(federation):
    body = "print('a', end=''); sys.stdout = sys.__stdout__; print('b', end=''); os.write(2, b'c')"
    assert sorted(run_job(get_fork_server(federation), build_job_source(body)).output) == [
        "a",
        "b",
        "c",
    ]


def test_each_worker_draws_its_own_random_numbers(federation):
    source = build_job_source(
        "import random; print(random.random(), np.random.rand(), torch.rand(()).item())"
    )
    first, second = (run_job(get_fork_server(federation), source).output.split() for _ in range(2))
    assert len({*first, *second}) == 6


def test_a_worker_keeps_its_files_between_rounds_and_leaves_none(federation, tmp_path):
    source = build_job_source("print(len(os.listdir())); open(str(time.time()), 'w').close()")
    with start_worker(get_fork_server(federation), source, scratch_parent=tmp_path) as one_round:
        assert [one_round().output for _ in range(3)] == ["0\n", "1\n", "2\n"]
    assert not list(tmp_path.iterdir())


def test_the_dry_run_is_sandboxed_and_a_failure_submits_nothing(federation, tmp_path):
    (tmp_path / "notes.txt").write_text("1")

    def job(data, path):
        with open(path) as file:
            return Contribution(sum={"n": int(file.read())})

    with pytest.raises(
        researcher.StudyError, match=r"On the mock.*does not allow.*Nothing was submitted"
    ):
        federation.submit(
            job, example={"path": str(tmp_path / "notes.txt")}, purpose="Reads my notes"
        )
    assert "Reads my notes" not in [study.purpose for study in federation.sites.studies()]
