import numpy as np
import pandas as pd
import pytest

from pointcloud_manifold.datasets import load_table

SHAPES = np.random.default_rng(0).normal(size=(3, 4, 3))
NAMES = ["007", "B", "A"]
LONG = pd.DataFrame(SHAPES.reshape(-1, 3), columns=[*"xyz"]).assign(
    landmark=[1, 2, 3, 4] * 3, specimen=np.repeat(NAMES, 4)
)
BARE = pd.DataFrame(SHAPES.reshape(3, -1))
WIDE = BARE.set_axis([f"{axis}{i}" for i in range(4) for axis in "xyz"], axis=1)
PARTS = [f"{part}_{axis}" for part in ("nose", "chin", "eye", "ear") for axis in "XYZ"]

TABLES = {
    "long": (LONG.to_csv(), {}),
    "long, by landmark": (LONG.sort_values("landmark", kind="stable").to_csv(), {}),
    "long, with normals": (LONG.assign(nx=0.5, ny=0.5, nz=0.5).to_csv(), {}),
    "long, decimal commas": (LONG.to_csv(sep=";", decimal=",", index=False), {}),
    "long, another name": (LONG.rename(columns={"specimen": "wing"}).to_csv(), {"by": "wing"}),
    "long, no header": (LONG[["specimen", *"xyz"]].to_csv(header=False, index=False), {"by": 0}),
    "long, id numbers the points": (LONG.rename(columns={"landmark": "id"}).to_csv(), {}),
    "long, positions and normals": (
        LONG.rename(columns={a: f"pos_{a}" for a in "xyz"}).assign(nx=0, ny=0, nz=1).to_csv(),
        {},
    ),
    "long, lm": (LONG.rename(columns={"landmark": "lm", "specimen": "skull"}).to_csv(), {}),
    "wide, axis before the part": (
        BARE.set_axis([f"{a}_{part}" for part in ("apex", "b", "c", "d") for a in "xyz"], axis=1)
        .sort_index(axis=1)
        .set_axis(NAMES)
        .to_csv(),
        {"dim": 3},
    ),
    "wide, geomorph": (
        WIDE.rename(columns=lambda name: f"{name[1]}.{name[0].upper()}").set_axis(NAMES).to_csv(),
        {},
    ),
    "wide": (WIDE.assign(name=NAMES, sex="f").to_csv(index=False), {}),
    "wide, numbered rows": (WIDE.assign(name=NAMES).to_csv(), {}),
    "wide, x first": (WIDE.sort_index(axis=1).set_axis(NAMES).to_csv(), {}),
    "wide, named parts": (BARE.set_axis(PARTS, axis=1).set_axis(NAMES).to_csv(), {}),
    "wide, no header": (BARE.set_axis(NAMES).to_csv(header=False), {"dim": 3}),
    "wide, pandas' header": (BARE.set_axis(NAMES).to_csv(), {"dim": 3}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_specimens(name, save):
    content, options = TABLES[name]
    data = load_table(save("a.csv", content), **options)
    np.testing.assert_array_equal(data.points, SHAPES)
    assert data.names.tolist() == NAMES


def test_bare_rows_are_specimens_without_names(save):
    data = load_table(save("a.txt", BARE.to_csv(sep=" ", header=False, index=False)), dim=2)
    np.testing.assert_array_equal(data.points, SHAPES.reshape(3, 6, 2))
    assert data.names is None


def test_a_landmark_that_all_specimens_lack_is_dropped(save):
    content = "specimen,x,y\n" + "".join(f"{name},,\n" + f"{name},1,2\n" * 3 for name in "AB")
    assert load_table(save("a.csv", content)).points.shape == (2, 3, 2)


def test_specimens_may_differ_in_size(save):
    data = load_table(save("a.csv", LONG[1:].to_csv()))
    assert [len(cloud) for cloud in data.points] == [3, 4, 4]
    np.testing.assert_array_equal(data[2].points[0], SHAPES[2])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (BARE.to_csv(header=False, index=False), {}, "12 coordinates.*pass a `dim`"),
        (BARE.to_csv(header=False), {"dim": 3}, "13 coordinates"),
        (BARE.iloc[:, 1:].to_csv(header=False), {"dim": 3}, "counts the rows"),
        (LONG.drop(columns="specimen").to_csv(), {}, "pass as `by`"),
        (LONG.to_csv(), {"by": "wing"}, "got 'wing'"),
        (LONG.replace("B", "").to_csv(), {}, "some are empty"),
        (WIDE.assign(x1=[0.5, None, 0.5]).to_csv(), {}, "line 3.*missing"),
        (LONG.replace("B", "A").to_csv(), {}, "landmarks repeat within one 'specimen'"),
        (LONG.sort_values("x").to_csv(), {}, "same landmarks in the same order"),
        (LONG.drop([0, 5, 10]).to_csv(), {}, "same landmarks in the same order"),
        ("specimen,x,y\nA,,\n" + "A,1,2\n" * 3 + "B,1,2\n" * 3 + "B,,\n", {}, "same landmarks"),
    ],
    ids=range(11),
)
def test_ambiguous_and_faulty_tables(content, options, cause, save, refused):
    refused(save("a.csv", content), cause, load_table, **options)
