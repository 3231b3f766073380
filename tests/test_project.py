"""The README's commands, the examples and the benchmarks run, and the docs agree with the code."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "attn_rewrite").rglob("*.py"))


def python(*args, check=True):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr[-3000:]
    return done.stdout if check else done


def test_the_readmes_command_and_code():
    readme = (ROOT / "README.md").read_text()
    command = re.search(r"^attn-rewrite (inspect \S+)", readme, re.M)[1]
    assert "1 of 1 site rewritten, 1 verified" in python(
        "-m", "attn_rewrite.cli", *shlex.split(command)
    )
    names = {"torch": torch, "model": torch.nn.Identity()}
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], names)
    assert names["model"](torch.ones(1)) == 1


def test_the_standard_example():
    assert float(python("examples/standard_attention.py").split()[-1]) < 1e-5


def test_the_equivalence_example():
    assert " passed" in python(
        "-m", "pytest", "-p", "no:cacheprovider", "examples/test_equivalence.py"
    )


def test_the_distributed_example():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = python(*launch, "--nproc-per-node", 2, "examples/distributed.py")
    assert output.count("verified: True") == 2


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


@pytest.mark.pretrained
def test_the_perplexity_example():
    pytest.importorskip("transformers")
    output = python("examples/gpt2_perplexity.py", "--length", 96, "--passages", 1)
    eager, exact, sparse, *_ = (float(line.split("|")[2]) for line in output.splitlines()[2:])
    assert exact == pytest.approx(eager, rel=1e-3)
    assert sparse > 1.2 * eager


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


def test_the_benchmark_does_not_time_a_wrong_or_exhausted_peer():
    from bench import measure
    from bench.work import attention

    work = attention("causal", 1, 2, 16, 8, torch.float32, "cpu")
    work.ports = {"wrong": lambda q, k, v: v, "greedy": lambda *_: torch.empty(2**48)}
    row = measure.row(work, False, "cpu", 2, ["eager", "wrong", "greedy"])
    assert row["wrong"]["failed"].startswith("wrong result")
    assert row["greedy"] == {"failed": "out of memory"}


def test_the_benchmark_tables_are_the_saved_results():
    from bench.tables import fill

    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert "<!-- kernels -->" in page
    assert fill(page, json.loads((ROOT / "bench/results/cpu.json").read_text())) == page


def test_every_reason_for_declining_is_documented():
    source = "".join(path.read_text() for path in SOURCES)
    codes = set(
        re.findall(r'(?:RefusedError|Refusal|drop|_decline)\(\s*(?:[\w.]+,\s*)?"([a-z-]+)"', source)
    )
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
