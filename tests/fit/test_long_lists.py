from types import SimpleNamespace

import torch

import zoo
from deburr import Engine
from deburr.fit.long_lists import ListTutor
from deburr.fit.losses import avoiding, preferred
from deburr.habits.markers import Markers
from deburr.measure.passages import Passage, Phrase


def test_which_choices_are_banned(tiny):
    words, engine = zoo.tokenizer(), Engine.load(tiny("llama"), "float32")
    markers = Markers(["my ", "for the ", "zebras ", r"re:\A\W*you\b"])
    tutor = ListTutor(SimpleNamespace(engine=engine), SimpleNamespace(detector=markers))
    said = words.encode(" is for a zebras")
    (my,), (the,), (you,), (to,) = map(words.encode, (" my", " the", " you", " to"))
    logits = torch.full((len(said), len(words)), -30.0)
    logits[:, [my, the, you, to]] = 0
    logits[range(len(said)), said] = 0
    logits[1, my] = 10  # nothing else is left there
    bans = set(map(tuple, tutor._banned(Phrase([7, *said], len(said)), logits).T.tolist()))
    always = {(row, my) for row in range(len(said)) if row != 1}
    assert [words.decode(said[row]) for row in (3, 4)] == [" ", "z"]
    assert bans == always | {(0, you), (2, the), (4, said[4])}


def test_a_ban_moves_its_probability_to_the_rest_in_proportion():
    reference = torch.tensor([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]]).log()
    term, logits = avoiding(Passage([1, 2], 2), reference, torch.tensor([[0], [0]]), 5), reference.clone()
    for _ in range(300):
        logits = logits - 0.2 * torch.autograd.grad(term.loss(logits.requires_grad_()), logits)[0]
    torch.testing.assert_close(logits.softmax(-1), torch.tensor([[0, 0.6, 0.4], [0.5, 0.3, 0.2]]), atol=0.01, rtol=0)


def test_the_push_on_a_whole_reply_fades():
    def push(original, sign):
        logits = torch.zeros(1, 4, requires_grad=True)
        return -float(
            torch.autograd.grad(preferred(Phrase([1, 2], 1), original, 1.0, sign).loss(logits), logits)[0][0, 2]
        )

    assert push(-1.4, 1) > 0.3 > 0.01 > push(-40, 1) > 0 > push(40, -1) > -0.01 > -0.3 > push(-1.4, -1)
