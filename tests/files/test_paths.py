"""Where `save` writes."""

import pytest

import jaxdp


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.npz"])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    jaxdp.save(f"~/{name}", jaxdp.envs.slippery_walk(5))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert jaxdp.load(f"~/{name}").mdp.num_states == 5


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        jaxdp.save(tmp_path / "absent" / "x.parquet", jaxdp.envs.slippery_walk(5))


def test_saving_with_the_arguments_swapped_is_refused():
    with pytest.raises(ValueError, match="expected the path of a file, found GridMDP"):
        jaxdp.save(jaxdp.envs.gridworld(2, 2), "grid.npz")
