"""Tables as people save and type them."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxdp
from jaxdp import reference

CLEAN = """state,action,next_state,probability,reward
low,wait,low,0.75,1.5
low,wait,high,0.25,-2
low,sell,gone,1,0.5
high,sell,gone,1,10
"""
PUBLIC = Path(__file__).parents[3] / "shared" / "models"


@pytest.fixture
def load(tmp_path):
    def load(text, name="model [1].csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return jaxdp.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My model\n\n" + CLEAN,
        "My model,,,,\n,,,,\n" + CLEAN + ",,,,\n",
        CLEAN.replace("\n", "\n\n").replace(",", " , "),
        CLEAN.replace("state,action,next_state", '"State","ACTION","Next State"'),
        CLEAN.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
        CLEAN.replace("0.75", "75%").replace("0.25", "1/4").replace("-2", "\u22122"),
        CLEAN.replace("\n", ",note\n"),
    ],
)
def test_every_spelling_gives_the_same_model(load, text):
    loaded = load(text)
    transitions, rewards = jaxdp.to_dense(loaded.mdp)
    assert (loaded.states, loaded.actions) == (["gone", "high", "low"], ["sell", "wait"])
    assert transitions[2].tolist() == [[1, 0, 0], [0, 0.25, 0.75]]
    assert rewards.tolist() == [[0, 0], [10, -np.inf], [0.5, 0.625]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.25", "0.15"), "state 'low', action 'wait' sum to 0.9"),
        (
            CLEAN.replace("10", "ten"),
            "reward 'ten' is not a number, in the row with state 'high', action 'sell'",
        ),
        (CLEAN.replace("10", "nan"), "reward must be finite .* state 'high', action 'sell'"),
        (CLEAN.replace(",10", ""), "reward is empty, in the row with state 'high'"),
        (CLEAN.replace("10", '"1,000"'), "thousands separator"),
        (CLEAN.replace("1.5", "1,5"), "'5' lies beyond the header's last column"),
        (CLEAN.replace("wait,high", "wait,High"), "'High' .* letter case"),
        (CLEAN.replace("probability", "chance"), "no column probability"),
        (CLEAN.replace("reward", "reward,Reward"), "2 columns for reward"),
        (CLEAN.splitlines()[0], "no transitions"),
        ("", "empty"),
        (CLEAN.replace("low", "tiède").encode("latin-1"), "UTF-8"),
        (
            "idoutcome,idstatefrom,idaction,idstateto,probability,reward\n0,0,0,0,.5,1\n1,0,0,0,.5,1",
            "stacks several",
        ),
    ],
)
def test_a_fault_is_named_by_the_files_own_labels(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_numbers_with_gaps_are_ordered_as_numbers_and_done_is_honoured(load):
    loaded = load(
        "state,action,next_state,probability,reward,done\n10,7,2.0,1,1,\n2,1,10,1,3,TRUE\n"
    )
    assert (loaded.states, loaded.actions) == ([2, 10], [1, 7])
    assert reference.policy_iteration(*jaxdp.to_dense(loaded.mdp), 1.0)[0].tolist() == [3, 4]


@pytest.mark.skipif(
    not PUBLIC.is_dir(), reason="the public model files are not beside this checkout"
)
def test_public_files():
    for name, answer in json.loads((PUBLIC / "answers.json").read_text()).items():
        loaded = jaxdp.load(PUBLIC / name)
        assert loaded.states == answer["states"]
        np.testing.assert_allclose(
            jaxdp.solve(loaded.mdp, answer["gamma"]).value, answer["value"], atol=1e-6, rtol=0
        )
    with pytest.raises(ValueError, match="idoutcome"):
        jaxdp.load(PUBLIC / "small_oneaction.csv")
