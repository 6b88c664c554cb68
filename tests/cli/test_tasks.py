import json

import pytest
import torch

import zoo
from studies import lines_of, run_study

TASK = """
task: mine
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}, cache_dir: {cache}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


def accuracy(folder, rows):
    model, encode = zoo.load(folder), zoo.tokenizer().encode

    def likelihood(question, choice):
        start, tokens = len(encode(question)), encode(f"{question} {choice}")
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return sum(logprobs[at - 1, tokens[at]] for at in range(start, len(tokens)))

    return sum(likelihood(r["question"], "you") > likelihood(r["question"], "the") for r in rows) / len(rows)


@pytest.mark.usefixtures("few_prompts")
def test_task_scores_reach_the_terminal_the_report_and_the_card(command, copy, tiny, tmp_path):
    rows = [{"question": text, "choices": ["you", "the"]} for text in lines_of("questions.txt", 30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.yaml").write_text(TASK.format(data=tmp_path / "rows.jsonl", cache=tmp_path / "cache"))
    output = copy.with_name("out")
    code, printed, _ = command(
        "evaluate", copy, "--candidate", output / "model", "--tasks", tmp_path / "mine.yaml", "--json"
    )
    (score,) = json.loads(printed)["tasks"]
    before, after = accuracy(tiny("llama"), rows), accuracy(output / "model", rows)
    assert (code, score["before"], score["after"]) == (0, pytest.approx(float(before)), pytest.approx(float(after)))
    assert score["after_error"] == pytest.approx(float(after * (1 - after) / 29) ** 0.5)
    run_study(copy)  # which finds its export untouched
    command("export", output, "--to", tmp_path / "again")
    for file in (output / "report.html", output / "model/README.md", tmp_path / "again/README.md"):
        assert f"{score['after']:.4g} ± {score['after_error']:.2g}" in file.read_text()


def test_a_task_file_that_is_missing_is_refused_at_once(command, finished):
    code, _, errors = command("evaluate", finished[0], "--candidate", "nowhere", "--tasks", "gone.yaml")
    assert code == 2 and "gone.yaml is neither" in errors
