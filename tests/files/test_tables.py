"""Tables as people save and type them."""

import gzip
import io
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
HEADER = CLEAN.splitlines(keepends=True)[0]
PUBLIC = Path(__file__).parents[3] / "shared" / "models"


@pytest.fixture
def load(tmp_path):
    def load(text, name="model [1].csv", rewards=None, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        if rewards is not None:
            (tmp_path / "rewards.csv").write_text(rewards)
            options["rewards"] = tmp_path / "rewards.csv"
        return jaxdp.load(tmp_path / name, **options)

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
        '"Shop" model\n' + CLEAN,
        '"Shop model\n' + CLEAN,
        CLEAN.replace("state,action,next_state", "stateFrom,action,stateTo"),
        CLEAN.replace(",", ";").replace("1.5", "1.500").replace("0.5", "0.500"),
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
        (CLEAN.replace("wait,high", "wait,high."), "'high.' has no rows"),
        (CLEAN.replace("wait,high", "wait,\uff48igh"), "look alike"),
        (CLEAN.replace("probability", "chance"), "no column probability"),
        (CLEAN.replace("reward", "reward,Reward"), "2 columns for reward"),
        (CLEAN.splitlines()[0], "no transitions"),
        ("", "empty"),
        (CLEAN.removeprefix(HEADER), "no header.* names state, action, next_state"),
        ("0,0,1,1,5\n1,0,0,1,2\n2,0,0,1,2\n3,0,0,1,2\n4,0,0,1,2", "no header"),
        ("0.5,0.5\n0.1,0.9", "square matrix"),
        ("0,5;0,5\n0,1;0,9", "square matrix"),
        ("5.0e-01 5.0e-01\n1.0e-01 9.0e-01", "square matrix"),
        (",0,1,2\n0,0.5,0.5,0\n1,0,0.1,0.9\n2,0,0,1", "square matrix"),
        ("state,sun,rain\nsun,0.5,0.5\nrain,0.1,0.9", "square matrix"),
        (("0.01," * 99 + "0.01\n") * 100, "square matrix"),
        ("2 2 3\n0 0 0 0.5 go\n0 0 1 0.5 go\n1 0 1 1 stay", "model checker"),
        ("mdp\n0 0 1 1\n1 0 1 1", "model checker"),
        ("// Exported\n@type: MDP\n@model\nstate 0 init\n\taction 0\n\t\t0 : 1", "model checker"),
        (HEADER + "0,x,0.5,1,1\n1,x,0,1,1", "next_state 0.5 is not a whole number"),
        (HEADER.replace("\n", ",state_is_terminal\n") + "a,x,a,1,1,true", "'a', so all rows"),
        (HEADER.replace(",", ";") + "a;x;b;1;1.500\nb;x;a;1;900", "'1.500' may or may not"),
        (HEADER.replace(",", ";") + "a;x;b;1;1.234", "'1.234' may or may not"),
        (HEADER.replace(",", "\t") + "a\tx\tb\t1\t1.500\nb\tx\ta\t1\t900", "'1.500' may"),
        (HEADER + "1.1,x,1.2,1,0\n1.2,x,1.10,1,0", "'1.10' and '1.1', in different columns"),
        (HEADER.replace("\n", ",game_over\n") + "a,x,a,1,1,true", "'game_over' may mark"),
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


def table_of(chances):
    return HEADER + "".join(f"a,x,end{i},{x},{i}\n" for i, x in enumerate(chances.split()))


@pytest.mark.parametrize(
    ("printed", "meant"),
    [
        ("0.3333 0.3333 0.3333", [1 / 3] * 3),
        ("0.333 0.333 0.333", [1 / 3] * 3),
        ("33.33% 33.33% 3.333e-1", [1 / 3] * 3),
        ("0.1429 " * 7, [1 / 7] * 7),
        ("0.99 0.01004", np.array([0.99, 0.01004]) / 1.00004),
    ],
)
def test_a_row_that_misses_one_by_its_printed_digits_is_scaled(load, printed, meant):
    transitions, _ = jaxdp.to_dense(load(table_of(printed)).mdp)
    np.testing.assert_allclose(transitions[0, 0, 1:], meant, rtol=1e-14)


@pytest.mark.parametrize(
    "printed", ["0.33 0.33 0.33", "0.33330 0.33330 0.33330", "0.5 0.4995", "0.9999", "2/3 333/1000"]
)
def test_a_row_that_misses_one_by_more_is_refused(load, printed):
    with pytest.raises(ValueError, match=r"sum to 0\.99"):
        load(table_of(printed))


@pytest.mark.parametrize("rewards", ["state,value\na,3", "state,value,reward\na,7,3"])
def test_value_stands_in_for_reward_in_a_table_of_rewards(load, rewards):
    loaded = load("state,action,next_state,probability\na,x,a,1", rewards=rewards)
    assert jaxdp.to_dense(loaded.mdp)[1].tolist() == [[3]]


@pytest.mark.parametrize("name", ["model.csv", "model.parquet"])
def test_a_terminal_state_stays_terminal_if_it_is_a_start_or_never_reached(tmp_path, name):
    terminal, start = [False, True, True, False], [0.5, 0.5, 0, 0]
    mdp = jaxdp.from_transitions(
        [0, 0, 3],
        [0, 1, 0],
        [1, 3, 3],
        [1.0, 1.0, 1.0],
        [2.0, 1.0, 0.0],
        done=[False, False, True],
        terminal=terminal,
        start=start,
    )
    jaxdp.save(tmp_path / name, mdp)
    loaded = jaxdp.load(tmp_path / name).mdp
    assert (loaded.terminal.tolist(), loaded.start.tolist()) == (terminal, start)


def values(loaded, gamma=1.0):
    value, _ = reference.policy_iteration(*jaxdp.to_dense(loaded.mdp), gamma)
    return dict(zip(loaded.states, value.tolist(), strict=True))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1.1,x,1.10,1,1\n1.10,x,2,1,2", {"1.1": 3, "1.10": 2, "2": 0}),
        ("01,x,1,1,1\n1,x,2,1,2", {"01": 3, "1": 2, "2": 0}),
        ("1.1,x,1.10,1,1\n1.10,x,2.0,1,2\n2,x,3.0,1,4", {"1.1": 7, "1.10": 6, "2": 4, "3.0": 0}),
        ("1.1,x,1.1,0.5,1\n1.1,x,1.10,0.5,1", {"1.1": 2, "1.10": 0}),
        ("1,x,2.0,1,1\n2,x,3.0,1,2", {1: 3, 2: 2, 3: 0}),
        ("1,x,2.0,1,1\n2,x,end,1,2", {"1": 3, "2": 2, "end": 0}),
        ("0.25,x,0.50,1,1\n0.5,x,0.75,1,2", {0.25: 3, 0.5: 2, 0.75: 0}),
        ("01,x,02,1,1\n02,x,10,1,2", {1: 3, 2: 2, 10: 0}),
        ("-0.0,x,1,0.5,1\n0.0,x,1,0.5,1", {0: 1, 1: 0}),
        ("a,01,b,1,1\na,1,b,1,2", {"a": 2, "b": 0}),
    ],
)
def test_spellings_differ_within_a_column_and_match_between_columns(load, rows, expected):
    assert values(load(HEADER + rows)) == expected


@pytest.mark.parametrize("separator", ["\t", ";"])
def test_labels_may_hold_more_commas_than_a_row_has_separators(load, separator):
    text = HEADER.replace(",", "|") + "(0,0,0,1)|(1,0)|(0,0,1,0)|1|2.5\n"
    assert values(load(text.replace("|", separator))) == {"(0,0,0,1)": 2.5, "(0,0,1,0)": 0}


def test_episode_done_is_read_and_a_column_that_only_sounds_like_it_is_not(load):
    table = HEADER.replace("\n", ",{}\n") + "a,x,a,1,1,{}"
    assert values(load(table.format("episode_done", "True")), 0.5) == {"a": 1}
    assert values(load(table.format("done_by", "Ann")), 0.5) == {"a": 2}


@pytest.mark.parametrize("reward", ["1,200.5", "1.200,5", "1\u00a0200,5"])
def test_a_thousands_separator_that_can_be_nothing_else(load, reward):
    assert values(load(HEADER + f'a,x,b,1,"{reward}"'))["a"] == 1200.5


def test_a_compressed_table(load):
    packed = gzip.compress(CLEAN.encode())
    assert values(load(packed, "m.csv.gz")) == values(load(CLEAN))
    with pytest.raises(ValueError, match="cannot be read"):
        load(packed[:-20], "m.csv.gz")


@pytest.mark.parametrize("name", ["m.npy", "m.csv"])
def test_a_binary_file_is_told_the_formats(load, name):
    np.save(binary := io.BytesIO(), np.eye(3))
    with pytest.raises(ValueError, match="not in a format that jaxdp reads"):
        load(binary.getvalue(), name)


MOVES = "stateFrom,action,stateTo,probability\n0,0,1,1\n0,1,2,1\n1,0,2,1\n"


@pytest.mark.parametrize(
    ("rewards", "pay_terminal", "expected"),
    [
        ("state,action,reward\n1.0,0,5\n0.0,1,3\n0.0,0,-1\n1.0,1,0", None, [4, 5, 0]),
        ("state;action;next state;reward\n0;0;1;0,5\n0;1;2;3\n1;0;2;4", None, [4.5, 4, 0]),
        ("state,reward\n0,1\n1,2", None, [3, 2, 0]),
        ("state,reward\n0,-1\n1,-1\n2,-1", None, [-1, -1, 0]),
        ("state,reward\n0,1\n1,2\n2,7", True, [10, 9, 7]),
        ("state,reward\n0,1\n1,2\n2,7", False, [3, 2, 0]),
    ],
)
def test_rewards_in_a_second_table(load, rewards, pay_terminal, expected):
    loaded = load(MOVES, rewards=rewards, pay_terminal=pay_terminal)
    assert list(values(loaded).values()) == expected


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("state,reward\n0,1\n1,2\n2,7", "state 2 is terminal .* pay_terminal"),
        ("state,reward\n0,1\n1,2\n3,0", "a row for state 3"),
        ("state,reward\n0,1", "no row for state 1"),
        ("state,reward\n0,1\n1,2\n1,3", "state 1 both 2 and 3"),
        ("state,action,reward\n0,0,1\n0,1,1\n1,0,1\n1,1,9", "a row for state 1, action 1"),
        ("state,reward\n0,much", "rewards.csv: reward 'much' is not a number"),
    ],
)
def test_a_second_table_must_fit_the_first(load, rewards, message):
    with pytest.raises(ValueError, match=message):
        load(MOVES, rewards=rewards)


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


def test_a_saved_end_with_the_only_fractional_label_opens(tmp_path):
    mdp = jaxdp.from_transitions([0, 1], [0, 0], [1, 2], [1.0, 1.0], [1.0, 1.0])
    jaxdp.save(tmp_path / "model.csv", mdp, states=[0, 1, 1.5])
    assert jaxdp.load(tmp_path / "model.csv").states == [0, 1, 1.5]
