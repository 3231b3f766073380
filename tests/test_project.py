"""The README's commands, the examples and the benchmarks run, and the docs agree with the code."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import attn_rewrite
from examples.standard_attention import StandardAttention
from tests.support import largest_allocation

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "attn_rewrite").rglob("*.py"))


def python(*args, check=True):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr[-3000:]
    return done.stdout if check else done


def test_the_readmes_code():
    """Its command is tested with the command line."""
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert len(snippets) == 2
    for snippet in snippets:
        names = {
            "torch": torch,
            "attn_rewrite": attn_rewrite,
            "model": StandardAttention(16, 2).eval(),
        }
        x, known = torch.randn(2, 300, 16), len(attn_rewrite.compiled_report().sites)
        with torch.no_grad():
            want = names["model"](x)
            exec(snippet, names)
            torch.testing.assert_close(names["model"](x), want)
        assert [site.verified for site in attn_rewrite.compiled_report().sites[known:]] == [True]


def test_the_standard_example():
    assert float(python("examples/standard_attention.py").split()[-1]) < 1e-5


@pytest.mark.slow
def test_the_equivalence_example():
    assert " passed" in python(
        "-m", "pytest", "-p", "no:cacheprovider", "examples/test_equivalence.py"
    )


@pytest.mark.slow
def test_the_distributed_example():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = python(*launch, "--nproc-per-node", 2, "examples/distributed.py")
    assert output.count("verified: True") == 2


@pytest.mark.slow
def test_the_classifier_example(tmp_path):
    yaml = pytest.importorskip("yaml")
    config = yaml.safe_load((ROOT / "examples/classifier/full.yaml").read_text())
    config["model"] |= {"d_model": 16, "num_layers": 1, "d_ff": 16, "n_heads": 2}
    config["model"]["attention_type"] = ["standard", "flash", "logsparse"]
    config["training"] |= {"max_seq_len": 32, "batch_size": 2, "learning_rate": 0.02}
    config["training"]["compiler"] = "aot_eager"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    lines = [json.dumps({"input_ids": [1 + n % 2] * (20 + n), "label": n % 2}) for n in range(16)]
    for name in ("train.jsonl", "val.jsonl"):
        (tmp_path / name).write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    command = "examples/classifier/train.py", tmp_path / "config.yaml"
    rows = [line.split("|") for line in python(*command).splitlines()[2:]]
    assert [(row[1].strip(), float(row[2])) for row in rows] == [
        (kind, 1.0) for kind in config["model"]["attention_type"]
    ]
    (tmp_path / "val.jsonl").write_text(f"{lines[0]}\n{{}}")
    assert "val.jsonl:2: KeyError('input_ids')" in python(*command, check=False).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("d_model: 32", "d_model: '32'", None),
        ("learning_rate: 0.002", 'learning_rate: "2e-3"', None),
        ("d_model: 32", "d_model:", "model.d_model must be a positive whole number"),
        ("{ train: 480, val: 200 }", "", "'synthetic' is missing or empty"),
        (None, "", "'model' is missing or empty"),
    ],
)
def test_the_classifiers_configuration(old, new, message, tmp_path):
    pytest.importorskip("yaml")
    from examples.classifier.configuration import read

    clean, changed = ROOT / "examples/classifier/small.yaml", tmp_path / "config.yaml"
    changed.write_text(clean.read_text().replace(old, new) if old else new)
    if message is None:
        assert read(changed) == read(clean)
    else:
        with pytest.raises(ValueError, match=message):
            read(changed)


@pytest.mark.slow
def test_the_gpu_script_rehearses_and_resumes(tmp_path):
    variables = {"REHEARSE": "1", "KEPT": str(tmp_path / "kept"), "OMP_NUM_THREADS": "1"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for done in 1, 2:
        out = tmp_path / str(done)
        environment = os.environ | variables | {"OUT": str(out)}
        subprocess.run(["bash", "bench/gpu.sh", "tune"], cwd=ROOT, env=environment, check=True)
        (results,) = json.loads((out / "tiles.json").read_text()).values()
        assert len(results) == done


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_perplexity_example():
    pytest.importorskip("transformers")
    output = python("examples/gpt2_perplexity.py", "--length", 96, "--passages", 1)
    eager, exact, sparse, *_ = (float(line.split("|")[2]) for line in output.splitlines()[2:])
    assert exact == pytest.approx(eager, rel=1e-3)
    assert sparse > 1.2 * eager


@pytest.mark.slow
def test_the_benchmark_saves_and_resumes(tmp_path):
    results = tmp_path / "results.json"
    common = "-m", "bench", "--preset", "tiny", "--rounds", 2, "--output", results
    python(*common, "article", "--peers", "eager", "sdpa", "ours")
    first = json.loads(results.read_text())["rows"]
    python(*common, "article", "kernels", "logsparse", "--peers", "eager", "sdpa")
    rows = json.loads(results.read_text())["rows"]
    assert [row for row in rows if row["labels"]["suite"] == "article"] == first
    assert len(rows) == 23
    if not torch.cuda.is_available():
        assert all(peer["ms"] > 0 for row in rows for peer in row["peers"].values())


@pytest.mark.slow
def test_the_fuse_benchmark_times_every_model(tmp_path):
    pytest.importorskip("transformers")
    results = tmp_path / "results.json"
    python("-m", "bench", "fuse", "--preset", "tiny", "--rounds", 2, "--output", results)
    rows = json.loads(results.read_text())["rows"]
    assert len(rows) == 12
    assert all(row["peers"][peer]["ms"] > 0 for row in rows for peer in ("eager", "fuse"))


@pytest.mark.slow
def test_the_host_benchmark_prints_each_target(monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # it would run the kernels, slowly
    assert len(re.findall("at most|at least", python("-m", "bench.host", "--rounds", 1))) == 5


def test_the_benchmarks_peers_are_not_fused():
    from bench import measure, models

    work = models.standard(1, 512, torch.float32, "cpu")
    peers = measure.peers(work, "cpu", ["eager", "fuse"])
    eager, _ = (largest_allocation(partial(f, *work.args)) for f in peers.values())
    assert eager == 8 * 512 * 512 * 4
    assert largest_allocation(partial(peers["fuse"], *work.args)) < eager


def test_the_benchmark_does_not_time_a_wrong_or_exhausted_peer():
    from bench import measure
    from bench.work import attention

    work = attention("causal", 1, 2, 16, 8, torch.float32, "cpu")
    work.ports = {"wrong": lambda q, k, v: v, "greedy": lambda *_: torch.empty(2**48)}
    row = measure.row(
        work, measure.peers(work, "cpu", ["eager", "wrong", "greedy"]), False, "cpu", 2
    )
    assert row["wrong"]["failed"].startswith("wrong result")
    assert row["greedy"] == {"failed": "out of memory"}


@pytest.mark.parametrize(("page", "results"), [("benchmarks", "cpu"), ("benchmarks-gpu", "h100")])
def test_the_benchmark_tables_are_the_saved_results(page, results):
    from bench.tables import fill

    page = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert "<!-- kernels -->" in page
    assert fill(page, json.loads((ROOT / f"bench/results/{results}.json").read_text())) == page


def test_every_reason_for_declining_is_documented():
    source = "".join(path.read_text() for path in SOURCES)
    refusing = r'(?:RefusedError|Refusal|Cause|drop|_decline)\(\s*(?:[^,"]+,\s*)?'
    calls = rf'(?:{refusing}|(?<!-)code ?= ?|reason = )"([a-z-]+)"'
    codes = set(re.findall(calls, source))
    assert codes == set(re.findall(r"^## `(.+)`", (ROOT / "docs/declined.md").read_text(), re.M))


def test_it_runs_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch\n"
        "f = lambda q: (q @ q.mT).tanh().softmax(-1) @ q\n"
        "options = {'compiler': 'aot_eager', 'strict': True}\n"
        "q = torch.randn(2, 9, 4)\n"
        "fused = torch.compile(f, backend='attn_rewrite', options=options)\n"
        "print(torch.dist(fused(q), f(q)).item())"
    )
    assert float(python("-c", program)) < 1e-5
