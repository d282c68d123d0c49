"""Ordinary tables get through, and columns that are no measurements are refused."""

import importlib
import pkgutil

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import statsmodels.datasets

from fedbias import DataError, DataWarning
from fedbias.data import read

ROWS = 48


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "site": np.repeat(["a", "b", "c", "d"], ROWS // 4),
            "x": generator.normal(size=ROWS).round(2),
            "y": np.arange(ROWS) % 2,
        }
    )


def fit(frame, **options):
    return read(frame, **{"client": "site", "target": "y", "standardize": False, **options})


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (np.linspace(-1, 1, 40), [-999] * 3),
        (np.linspace(-1, 1, 40), [-200] * 3),
        (np.linspace(-1, 1, 40), [9999] * 3),
        (np.linspace(-1, 1, 40), [-999, -998, -998, 9999]),
        (np.linspace(-1, 1, 40).astype(np.float32), [-99.9] * 2),
        (np.linspace(650, 2000, 40), [-200] * 3),
        (np.arange(30, 70), [-9] * 2),
        (np.arange(30, 70), [-1] * 2),
        (np.arange(100, 600, 13), [999] * 10),
        ([1, 2, 3, 4, 5], [99] * 2),
        ([1, 2, 3, 4, 5], [77, 77, 88, 88]),
        ([0, 1], [9] * 5),
        ([0, 1], [9]),
        ([1, 2], [7, 9, 9]),
        ([1, 2, 3, 4], [8, 9]),
    ],
)
@pytest.mark.parametrize("column", ["x", "y"])
def test_codes_for_missing_are_refused_and_both_remedies_work(frame, column, values, codes):
    frame[column] = np.resize(values, ROWS)
    frame.loc[: len(codes) - 1, column] = np.array(codes, frame[column].dtype)
    option = ",".join(map(str, sorted(set(codes))))
    with pytest.raises(
        DataError, match=f"'{column}' has .* {len(codes)} rows?,.*missing='{option}'"
    ):
        fit(frame)
    assert fit(frame, missing=option).sizes.sum() == ROWS - len(codes)
    assert fit(frame, not_missing=option).sizes.sum() == ROWS


def test_naming_a_column_does_not_confirm_its_codes(frame):
    frame.loc[:2, "x"] = -999
    with pytest.raises(DataError, match="'x' has -999"):
        fit(frame, features="x")
    assert fit(frame, exclude="x").sizes.sum() == fit(frame, features=[]).sizes.sum() == ROWS


@pytest.mark.parametrize("positive", [None, ">0", 1])
def test_a_code_in_a_binary_target_joins_neither_class(frame, positive):
    frame.loc[:2, "y"] = 9
    with pytest.raises(DataError, match="'y' has 9 in 3 rows"):
        fit(frame, outcome="binary", positive=positive)


def test_a_code_that_is_real_in_another_column_is_settled_for_its_own(frame):
    frame = frame.assign(smoker=np.arange(ROWS) // 3 % 2, visits=np.arange(ROWS) % 11)
    frame.loc[:4, "smoker"] = 9
    with pytest.raises(DataError, match=" missing='smoker=9'"):
        fit(frame)
    for missing in ("smoker=9", {"SMOKER": [9.0]}):
        assert fit(frame, missing=missing).features[:, 3].tolist() == frame.visits[5:].tolist()
    assert fit(frame, not_missing={"smoker": 9}).sizes.sum() == ROWS
    with pytest.raises(DataError, match="'smoker' has 9"):
        fit(frame, not_missing={"visits": 9})
    with pytest.raises(DataError, match="no column 'smokr' for missing"):
        fit(frame, missing="smokr=9")


@pytest.mark.parametrize("rows", [12, 60, 2000])
def test_measurements_raise_no_doubt(rows):
    generator = np.random.default_rng(rows)
    draws = {
        "age": lambda: generator.integers(18, 100, rows),
        "cost": lambda: generator.lognormal(3, 2, rows).round(),
        "count": lambda: generator.negative_binomial(0.5, 0.1, rows),
        "change": lambda: generator.standard_t(3, rows).round(),
        "dose": lambda: generator.choice([0, 1, 10, 100, 1000], rows),
        "income": lambda: generator.normal(5e4, 1e4, rows).round(),
    }
    table = {f"{name}{copy}": draw() for name, draw in draws.items() for copy in range(20)}
    assert read(table, target="age0", clients=2).features.shape == (rows, len(table))


@pytest.mark.parametrize(
    "values",
    [[3, 4, 4, 5, 6, 6, 8], [1, 3, 9], [0, 3, 6, 9], [-1, 0, 1], [*range(10)], [0, 0, 0, 5, 100]],
)
def test_scales_and_designs_are_no_codes(values):
    table = {"x": np.resize(values, 200), "y": np.arange(200) % 2}
    assert read(table, target="y", clients=1).sizes.sum() == 200


def test_the_real_tables_of_two_libraries_are_not_doubted():
    found = pkgutil.iter_modules(statsmodels.datasets.__path__, "statsmodels.datasets.")
    modules = [importlib.import_module(m.name) for m in found if m.ispkg and "tests" not in m.name]
    tables = [module.load_pandas().data for module in modules]
    for name in ("iris", "wine", "breast_cancer", "diabetes", "digits", "linnerud"):
        tables.append(getattr(sklearn.datasets, f"load_{name}")(as_frame=True).frame)
    assert len(tables) > 30
    for table in tables:
        numbers = table.select_dtypes("number")
        data = read(numbers, target=np.arange(len(table)) % 2, clients=1)
        assert set(data.coordinates[1:]) == set(numbers.columns[numbers.nunique() > 1])


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(1, ROWS + 1),
        np.random.default_rng(0).permutation(ROWS) + 1000,
        np.arange(ROWS) * 3 // 2,
        np.tile(np.arange(1, 13), 4),
        np.tile(np.arange(1, 13) * 3 // 2 + 100, 4),
    ],
    ids=["plain", "shuffled", "with gaps", "within sites", "within sites, with gaps"],
)
def test_a_row_number_is_refused_unless_it_is_asked_for(frame, numbers):
    frame = frame.assign(patient=numbers, x=frame.x.mask(frame.index == 5))
    with pytest.raises(DataError, match=r"'patient' looks like .* a row number.*exclude="):
        fit(frame)
    assert "patient" in fit(frame, features="x,patient").coordinates
    assert fit(frame, exclude="patient").coordinates == ("intercept", "x")


@pytest.mark.parametrize("name", ["patient_id", "PatientID", "id"])
def test_an_identifier_with_several_rows_each_is_refused(frame, name):
    with pytest.raises(DataError, match=f"'{name}' looks like an identifier"):
        fit(frame.assign(**{name: np.arange(ROWS) // 2 * 37}))


def test_time_is_no_row_number(frame):
    data = fit(frame.assign(week=np.arange(ROWS), born=1950 + np.arange(ROWS)))
    assert data.coordinates[2:] == ("week", "born")


def test_totals_are_no_client(frame):
    frame = frame.replace({"b": "Total"})
    with pytest.raises(DataError, match=r"look like totals.*missing='site=Total'"):
        fit(frame)
    assert fit(frame, missing="site=Total").client_names == ("a", "c", "d")
    assert "Total" in fit(frame, not_missing="Total").client_names


def test_rows_without_a_client(frame):
    with pytest.raises(DataError, match=r"44 of 48 rows have no client.*Fill it down"):
        fit(frame.assign(site=frame.site.mask(frame.site.duplicated())))
    with pytest.warns(DataWarning, match="24 of 48 rows have no client"):
        assert fit(frame.assign(site=frame.site.mask(frame.index >= 24))).sizes.sum() == 24


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float16"])
def test_a_narrow_float_is_compared_in_its_own_precision(frame, dtype, tmp_path):
    frame.loc[:2, "x"] = -99.9
    frame["level"] = np.resize([0.1, 0.3, 0.7], ROWS)
    narrow = frame.astype({"x": dtype, "level": dtype})
    narrow.to_parquet(tmp_path / "t.parquet")
    for source in (narrow, tmp_path / "t.parquet"):
        data = fit(source, missing="-99.9", categorical="level")
        assert data.sizes.sum() == ROWS - 3
        assert data.coordinates[2:] == ("level=0.3", "level=0.7")
        data = fit(source, target="level", features=[], outcome="binary", positive=">0.3")
        assert data.target.tolist() == (frame.level > 0.3).tolist()


def test_a_stata_float_is_single_precision(frame, tmp_path):
    frame.loc[:2, "x"] = -99.9
    frame.astype({"x": "float32"}).to_stata(tmp_path / "t.dta", write_index=False)
    assert fit(tmp_path / "t.dta", missing="-99.9").sizes.sum() == ROWS - 3


def test_single_precision_round_off_is_not_information(frame):
    celsius = (37 + frame.x / 10).astype("float32")
    frame = frame.assign(x=celsius, kelvin=celsius + np.float32(273.15))
    assert "'x' and 'kelvin' are linearly dependent" in fit(frame).collinear
    assert fit(frame.assign(kelvin=frame.kelvin + frame.y / np.float32(100))).collinear is None
    neighbours = np.resize([np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))], ROWS)
    assert fit(frame.assign(kelvin=neighbours)).coordinates == ("intercept", "x")


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (["checked"], "constant"),
        ([7.5], "constant"),
        (["2024-01-31"], "constant"),
        ([None], "empty"),
        (["seen", None, None], "constant where it is not missing; keep_blank='Remarks'"),
    ],
)
def test_a_constant_that_nobody_asked_for_costs_no_row(frame, values, note):
    data = fit(frame.assign(Remarks=np.resize(np.array(values, object), ROWS)))
    assert data.features.tolist() == fit(frame).features.tolist()
    assert data.report["notes"][0].startswith(f"left out 'Remarks', which is {note}")


def test_a_column_that_varies_only_in_incomplete_rows_is_left_out(frame):
    frame = frame.assign(z=[1, None, *[0] * (ROWS - 2)], x=frame.x.mask(frame.index == 0))
    data = fit(frame)
    assert (data.coordinates, data.sizes.sum()) == (("intercept", "x"), ROWS - 1)


def test_a_client_with_no_complete_row_can_be_left_out(frame):
    frame.loc[frame.site == "b", "x"] = np.nan
    with pytest.raises(DataError, match=r"'b' has no complete row.*drop_empty_clients=True"):
        fit(frame)
    data, without = fit(frame, drop_empty_clients=True, clients=3), fit(frame[frame.site != "b"])
    assert (data.client_names, data.sizes.tolist()) == (("a", "c", "d"), [12, 12, 12])
    assert data.features.tolist() == without.features.tolist()
    assert data.report["clients"][1] == {"name": "b", "read": 12, "dropped": 12, "kept": 0}
    assert data.by_client({"d": 4, "c": 3, "b": 2, "a": 1}) == [1, 3, 4]


@pytest.mark.parametrize("mark", ["Y", "x", 1, True])
def test_blank_can_be_a_class(frame, mark, tmp_path):
    marked = frame.assign(y=frame.y.map({1: mark}), flag=np.resize(["on", None, None], ROWS))
    marked.to_csv(tmp_path / "t.csv", index=False)
    for source in (marked, tmp_path / "t.csv"):
        with pytest.raises(DataError, match=r"in 24 rows, empty.*keep_blank='y'"):
            fit(source, outcome="binary")
        data = fit(source, outcome="binary", keep_blank="y,flag")
        assert data.target.tolist() == frame.y.tolist()
        assert data.coordinates[-1] == "flag=on"


def test_every_row_is_counted_when_none_is_complete():
    table = {"site": [None] * 200 + ["a"] * 20, "y": [1.0] * 200 + [None] * 20}
    with pytest.raises(DataError, match=r"220 rows, the client is missing in 200.*'y' in 20\."):
        fit(table)
    table["site"][0] = "b"
    with pytest.raises(DataError, match=r"'y' in 20\. Besides, there is no client in 199 rows"):
        fit(table)
