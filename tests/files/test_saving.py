"""What `save` writes, `load` reads."""

from pathlib import Path

import chex
import numpy as np
import pytest

import jaxdp
from jaxdp.files.writing import write_csv
from tests.examples import KINDS, TERMINAL, arrays, build


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_round_trip(tmp_path, kind, suffix):
    jaxdp.save(tmp_path / f"m{suffix}", build(kind))
    loaded = jaxdp.load(tmp_path / f"m{suffix}").mdp
    if suffix == ".npz" and kind != "function":
        chex.assert_trees_all_equal(loaded, build(kind))
    for found, expected in zip(jaxdp.to_dense(loaded), arrays(kind), strict=True):
        np.testing.assert_allclose(found[~TERMINAL], expected[~TERMINAL], atol=1e-14)


@pytest.mark.parametrize("kind", ["dense", "sparse", "ragged", "grid"])
def test_files_of_format_1_still_open(kind):
    loaded = jaxdp.load(Path(__file__).with_name("format_1") / f"{kind}.npz")
    chex.assert_trees_all_close(jaxdp.to_dense(loaded.mdp), arrays(kind), atol=1e-14)


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_labels_and_the_start_survive_and_stay_text(tmp_path, suffix):
    labels = ["'=x", "-", "=1+1", '@a, "b"', "naïve"]
    path = tmp_path / f"m{suffix}"
    jaxdp.save(path, jaxdp.envs.slippery_walk(5), states=labels, actions=["+", "b"])
    loaded = jaxdp.load(path)
    assert (loaded.states, loaded.actions) == (labels, ["+", "b"])
    assert loaded.mdp.start.tolist() == [0, 0, 1, 0, 0]
    assert suffix != ".csv" or "\n'=1+1,'+," in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format 2"),
        ({"successors": np.full((3, 4, 12), 12, np.int32)}, "damaged"),
        ({"probabilities": np.zeros((3, 4, 12))}, "damaged"),
        ({"payoffs": np.zeros((2, 4, 12))}, "damaged"),
        ({"payoffs": np.full((3, 4, 12), np.nan)}, "damaged"),
        ({"kind": "rows"}, "unknown kind 'rows'"),
        ({"states": np.array([{}] * 12)}, "pickle"),
    ],
)
def test_an_archive_is_checked(tmp_path, change, message):
    path = tmp_path / "m.npz"
    jaxdp.save(path, build("sparse"))
    with np.load(path) as saved:
        contents = dict(saved)
    np.savez(path, **contents | change)
    with pytest.raises(ValueError, match=message):
        jaxdp.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        jaxdp.load(path)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(ValueError, match="zip"):
        write_csv(path, {"a": [1, 2], "b": [1]})
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
