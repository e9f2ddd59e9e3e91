import numpy as np
import pandas as pd
import pytest

from pointcloud_manifold.datasets import read_cloud

POINTS = [[1.5, 2.25, -3.125], [-4.5, 5648349.895035, 6.5], [7.25, 0.5, 9.75], [0.1, 11.5, 12.5]]


def rows(form="{x} {y} {z}", points=POINTS):
    return "".join(
        form.format(x=x, y=y, z=z, i=i, n=i + 1) + "\n" for i, (x, y, z) in enumerate(points)
    )


CSV = rows("{x},{y},{z}")


SOUND = {
    "plain": rows(),
    "no last line end": rows().strip(),
    "windows": "\ufeff" + ("x,y,z\n" + CSV).replace("\n", "\r\n"),
    "old mac": rows().replace("\n", "\r"),
    "aligned": rows("  {x:18}\t\t{y:18} {z:18} "),
    "exponents": rows("{x:.17E} {y:+.17e} {z:.17e}"),
    "blank lines": rows("{x},{y},{z}\n  \n,,"),
    "comments": "# scan 1 of 2\n" + rows("{x} {y} {z}\n# 1 2 3"),
    "colours": rows("{x} {y} {z} 255 0 {i}"),
    "NaN in other columns": rows("{x},{y},{z},nan,"),
    "cloudcompare": "//X Y Z R G B Scalar field\n4\n" + rows("{x} {y} {z} 1 2 3 0.5"),
    "cloudcompare's heights": "//X Y Z Coord. Z\n" + rows("{x} {y} {z} {z}"),
    "cloudcompare's many fields": rows("{x} {y} {z} 9 9 9 0.5 1.000000 2.000000 7.5 0.6 0.8 0.0"),
    "numbered names between tabs": "name\tx\ty\tz\n" + rows("left eye {n}\t{x}\t{y}\t{z}"),
    "printed by pandas": pd.DataFrame(POINTS, columns=list("xyz")).to_string(float_format=str),
    "3D Slicer's table": "label,l,p,s,defined,description\n" + rows("F-{n},{x},{y},{z},1,"),
    "count": "4\n" + rows("{x} {y} {z} -1035 97 59 38"),
    "two scans": "3\n" + rows(points=POINTS[:3]) + "1\n" + rows(points=POINTS[3:]),
    "joined": "x y z\n" + rows(points=POINTS[:2]) + "x y z\n" + rows(points=POINTS[2:]),
    "molecule": "4\nsome atoms\n" + rows("C {x} {y} {z}"),
    "point names": rows("P{i};{x};{y};{z};a wall"),
    "a point named like a comment": "name,x,y,z\n#" + rows("P{i},{x},{y},{z}"),
    "other order": "id,Z,note,Y,X\n" + rows('{i},{z},"a, b",{y},{x}'),
    "a class named like a summary": rows("{x},{y},{z},mean"),
    "a long remark on totals": rows() + "# " + "total " * 999,
    "wide spaces beside others": rows("{x}\u3000{y}\xa0{z} wall"),
    "colours in one cell": rows("{x}\t{y}\t{z}\t255 128 100"),
    "unbreakable spaces": rows("{x}\xa0{y}\xa0{z}"),
    "padded with unbreakable spaces": rows("\xa0 {x} \xa0{y} \xa0 {z}"),
    "stray quotes": "x,y,z,note\n" + rows('{x},{y},{z},"wall'),
    "units": "Time [s]\tX (m)\tY (m)\tZ (m)\n" + rows("0.{i}\t{x}\t{y}\t{z}"),
    "units between spaces": "t (s) X (m) Y (m) Z (m)\n" + rows("0.{i} {x} {y} {z}"),
    "row of units": "Site 7,,\nCount,4,\n\nx,y,z\nm,m,m\n" + CSV,
    "title": "My laser scan\n" + rows(),
    "paraview": '"Normals:0","Points:0","Points:1","Points:2"\n' + rows("0.5,{x},{y},{z}"),
    "survey": "Point,Northing,Easting,Elevation\n" + rows("{n},{y},{x},{z}"),
    "normals first": "nx,ny,nz,pos_x,pos_y,pos_z\n" + rows("0,0,1,{x},{y},{z}"),
    "savetxt": "# t x y z\n" + rows("0.{i} {x} {y} {z}"),
    "R": '"x" "y" "z"\n' + rows('"{n}" {x} {y} {z}'),
    "R, some rows": '"x" "y" "z"\n' + rows('"{i}7" {x} {y} {z}'),
    "matlab": "% scan 1 of 2\n% x y z\n" + rows(),
    "pixels": "x,y,east,north,height\n" + rows("{i},7,{x},{y},{z}"),
    "pandas with labels": pd.DataFrame(POINTS).assign(label=7).to_csv(index=False),
    "pandas with text": pd.DataFrame(POINTS).assign(label="wall").to_csv(),
    "numbered empty cells": ",x,y,z\n" + rows("{i},,,\n" * 200 + "{i},{x},{y},{z}"),
    "R's empty pixels": '"x" "y" "z"\n' + rows('"{n}" NA NA NA\n' * 99 + '"{n}" {x} {y} {z}'),
    "3D Slicer": "# Markups fiducial file version = 4.11\n# CoordinateSystem = 0\n"
    + "# columns = id,x,y,z,ow,label,desc\n"
    + rows("{n},{x},{y},{z},1,tip,"),
    "facial landmarks": "version: 1\nn_points:  4\n{\n" + rows() + "}",
    "a dated title": "Scan of 2023-06-23 12:00\n" + rows(),
    "wrapped header": '"Y\n(m)","X\n(m)","Z\n(m)"\n' + rows("{y},{x},{z}"),
    "unknown names": "a,b,c\n" + CSV,
    "pandas": pd.DataFrame(POINTS).to_csv(),
    "pandas with names": pd.DataFrame(POINTS, columns=list("uvw")).to_csv(),
    "excel": "sep=;\nx;y;z;\n" + rows("{x};{y};{z};").replace(".", ","),
    "decimal commas and spaces": rows().replace(".", ","),
    "decimal commas and tabs": rows("{x}\t{y}\t{z}").replace(".", ","),
    "quoted decimal commas": rows('"{x}","{y}","{z}"').replace(".", ","),
    "bars": rows("{x} | {y} | {z}"),
    "minus signs": CSV.replace("-", "\N{MINUS SIGN}"),
    "latin-1 header": b"x;y;z;H\xf6he \xb0\n" + rows("{x};{y};{z};\xe4").encode("latin-1"),
    "empty pixels": "nan nan nan\n" * 40 + rows("{x} {y} {z}\nNaN -nan(ind) nan"),
    "empty cells": "x,y,z,i\n,,,0\n" + rows("{x},{y},{z},1\n,,,0"),
}


@pytest.mark.parametrize("name", SOUND)
def test_tables_as_they_are_saved(name, save):
    cloud = read_cloud(save("scan.TXT", SOUND[name]))
    assert cloud.dtype == np.float64
    assert cloud.tolist() == POINTS


FAULTY = {
    "it is empty": "",
    "holds no points": "x,y,z\n",
    "it holds no points": "nan nan nan\n" * 2,
    "UTF-16": CSV.encode("utf-16"),
    "line 5, '1 2'.*cut short": rows() + "1 2",
    "line 5.*expected 6 fields, got 4": rows("{x} {y} {z} 1 2 3") + "1 2 3 4\n",
    "line 5.*expected 4 fields, got 3": rows("{x},{y},{z},wall") + "1,2,3\n",
    "line 5.*expected 3 fields, got 4": CSV + "1,234.5,2,3\n",
    "line 81.*expected 3 fields, got 1": CSV * 20 + "\0" * 9,
    "promises 99,999,999,999 points but the file holds 4": "99999999999\n" + rows(),
    "promises 3 points but the file holds 4": "3\n" + rows(),
    "promises 9 points but the file holds 8": "5\n" + rows() + "4\n" + rows(),
    "line 1.*missing": ",2,3\n" + CSV,
    "line 5.*NaN or infinite": CSV + "1,inf,3\n",
    "line 1.*got 'about 1'": "about 1,2,3\n" + CSV,
    "line 1.*got '#REF!'": "#REF!,#REF!,#REF!\n" + CSV,
    "line 5.*got '#DIV/0!'": CSV + "#DIV/0!,2,3\n",
    "line 5.*got '1.234'": rows("{x};{y};{z}").replace(".", ",") + "1.234;2;3\n",
    "got '1,234.5'": rows('{x},"1,234.5",{z}'),
    "got 'True'": "x,y,z\n" + rows("{x},{y},True"),
    "may be a decimal mark or a thousands separator": "1,234\t12\t5,678\n",
    "in '1.234'": "1.234;12;5.678\n",
    "some commas may be decimal marks": CSV.replace(".", ","),
    "'1,5,2,5,3,5' some commas": "1,5,2,5,3,5\n4,0,7,5,9,1\n",
    "'1,50,2,25' some commas": "1,50,2,25\n14,10,7,75\n",
    "'1,5,2,25,3,125,255,0,0' some commas": "1,5,2,25,3,125,255,0,0\n" * 5,
    "or hold times": "".join(f"{i / 10} 0.5 1.5 2.5\n" for i in range(12)),
    "first column may number": "".join(f"{i * 5 % 12} 40 7 {i}\n" for i in range(12)),
    "3 names.*6 fields": "x,y,z\n" + CSV.replace(".", ","),
    r"columns=\(1, 2, 3\) if it does": rows("{n} {x} {y} {z}"),
    r"columns=\(1, 2\) if it does": rows("{n} {x} {y}"),
    "number the points or the specimens": rows("7,{x},{y},{z}"),
    "may number the points": "".join(f"{i:e} 0.5 1.5 2.5\n" for i in range(0, 40, 2)),
    "give it that suffix": "OFF\n4 0 0\n" + rows(),
    "tagged f, v": rows("v {x} {y} {z}") * 40 + "f 1 2 3\n",
    "'wing' names 2 specimens": "wing,landmark,x,y,z\n" + rows("a,{n},{x},{y},{z}\nb,{n},1,2,3"),
    "ESRI or GRASS grid": "ncols 3\nnrows 4\nxllcorner 0\nyllcorner 0\ncellsize 5\n" + rows(),
    "tagged d, p": "d 1 1 1\n" + rows("p {x} {y} {z}"),
    "'Specimen' names 2 specimens.*load_table": "Specimen,x,y,z\n" + rows("a,{x},{y},{z}\nb,1,2,3"),
    "load_table if each row is a specimen": "x1,y1,x2,y2\n" + rows("{x},{y},{z},{x}"),
    "the first column may": rows("{i}.0e+00 {x} {y} {z}") * 3,
    "may be a header or a point": "0,1,2\n" + CSV,
    "'0,1,2' may be a header": "0,1,2\n" + "7,3,5\n" * 20,
    r"columns=\(1, 2, 3\) if it is a point": "name,0,1,2\n" + rows("P{i},{x},{y},{z}"),
    "line 2.*missing": "x,y,z\n0.5,NA,NA\n" + CSV,
    "got .'x', 'y', ''.": "x,y,\n" + CSV,
    "got .'X', 'Y'": ("X,Y,\u0432\u044b\u0441\n" + CSV).encode("cp1251"),
    "got .'x', 'y', 'pos_x'": "x,y,pos_x,pos_y,pos_z\n" + rows("{i},7,{x},{y},{z}"),
    "transformation matrix": "1.0 0.0 0.0 2.5\n0.0 1.0 0.0 0.5\n0.0 0.0 1.0 0.5\n0.0 0.0 0.0 1.0\n",
    "got .'x', 'y', 'h'.": "x,y,h\n" + CSV,
    "got .'a', 'b', 'c', 'd'.": "a,b,c,d\n" + rows("0.5,{x},{y},{z}"),
    "got .'Time', 'of', 'scan'.": "Time of scan\n" + rows(),
    "one column each": "x,y,z,x,y,z\n" + rows("{x},{y},{z},{x},{y},{z}"),
    "'Total', may sum up": "id,x,y,z\n" + rows("{n},{x},{y},{z}") + "Total,4.3,5.6,7.8\n\n",
    "'Sum', may sum up": rows("P{n},{x},{y},{z}") + "Sum,4.3,5.6,7.8\n,,,\n# end\n",
    "thousands separator, got '6 280,5'": "1,5\t2,5\t6 280,5\n" * 3,
    "thousands separator, got '7.xa0280,5'": "1,5\t2,5\t7\xa0280,5\n" * 3,
    "thousands separator, got '8.u202f280.5'": "1.5 2.5 8\u202f280.5\n" * 3,
    "transposed": ("0.5 " * 10 + "\n") * 3,
    "12 columns of numbers.*load_table": ("0.5 " * 12 + "\n") * 30,
}


@pytest.mark.parametrize("cause", FAULTY)
def test_faulty_and_ambiguous_tables_are_refused(cause, save, refused):
    refused(save("scan.txt", FAULTY[cause]), cause)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (rows("{n} {x} {y} {z}"), {"columns": (1, 2, 3)}, POINTS),
        ("d,a,b,c\n" + rows("0.5,{z},{y},{x}"), {"columns": ["c", "b", "a"]}, POINTS),
        ("0,1,2\n" + CSV, {"columns": ["0", "1", "2"]}, POINTS),
        ("0,1,2\n" + CSV, {"columns": range(3)}, [[0, 1, 2], *POINTS]),
        ("0,1,2\n" + CSV * 5, {}, POINTS * 5),
        ("0,1,2,label\n" + rows("{x},{y},{z},wall") * 5, {}, POINTS * 5),
        ("0,1,2,3\n" + "7,3,5,9\n" * 20, {"columns": range(3)}, [[7, 3, 5]] * 20),
        ("2\n0,1,2\n3,4,5\n", {}, [[0, 1, 2], [3, 4, 5]]),
        ("0.5 1.5 2.5 255 0 0\n" * 12, {}, [[0.5, 1.5, 2.5]] * 12),
        ("//X Y Z Scalar field\n" + "0.5 1.5 2.5 0.1\n" * 12, {}, [[0.5, 1.5, 2.5]] * 12),
        ("1,234\t12\t5,678\n", {"decimal": ","}, [[1.234, 12, 5.678]]),
        ("1,234;12;5,678\n", {}, [[1.234, 12, 5.678]]),
        ("1,5 2,5\n3,5 4\n", {}, [[1.5, 2.5], [3.5, 4]]),
        ("100,5 200,25 300,75\n" * 3, {}, [[100.5, 200.25, 300.75]] * 3),
        ("name,x,y\nmean,1.5,2\n", {}, [[1.5, 2]]),
        (
            "".join(f"0.5,2.5,{'average' if i % 100 == 50 else 'good'}\n" for i in range(451)),
            {},
            [[0.5, 2.5]] * 451,
        ),
        ("12,5,41,180,92,233\n" * 12, {}, [[12, 5, 41]] * 12),
        ("//X Y Z ID\n" + "1 2 3 1\n1 2 3 2\n" * 3, {}, [[1, 2, 3]] * 6),
        (
            "".join(f"{i * i / 8} 0.5 1.5 0.1 0.2 0.3\n" for i in range(12)),
            {},
            [[i * i / 8, 0.5, 1.5] for i in range(12)],
        ),
        ("1,5 2,5\n", {"sep": ",", "columns": (0, 2)}, [[1, 5]]),
        ("id,x,y\n" + "1,2,3\n2,4,5\n" * 3, {"columns": ("x", "y")}, [[2, 3], [4, 5]] * 3),
        ("label,y,x\n1,2,3\n", {}, [[3, 2]]),
        ("10 5 1.5 9\n20 5 2.5 9\n", {}, [[10, 5, 1.5], [20, 5, 2.5]]),
    ],
)
def test_options_and_near_misses(content, options, expected, save):
    assert read_cloud(save("scan.csv", content), **options).tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "xyz"}, "columns must list"),
        ({"columns": (0, 0, 1)}, "distinct"),
        ({"columns": (-1, 0)}, "from 0"),
        ({"columns": (0, 3)}, "below 3 .* got 3"),
        ({"columns": ("x", "w")}, "got 'w'"),
        ({"sep": "::"}, "sep must be"),
        ({"decimal": ";"}, "decimal must be"),
        ({"key": "points"}, "key applies only to .npz"),
    ],
)
def test_bad_options(options, message, save):
    with pytest.raises(ValueError, match=message):
        read_cloud(save("scan.csv", "x,y,z\n" + CSV), **options)


def test_landmarks_of_slicer_5_have_more_fields_than_names(save):
    header = "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    content = header + rows("{n},{x},{y},{z},0,0,0,1,1,1,0,F-{n},,,2,0")
    assert read_cloud(save("a.fcsv", content)).tolist() == POINTS


def test_only_files_of_known_kinds_are_opened(tmp_path, save, refused):
    refused(save("scan.ptx", "4\n1\n"), "PTX files are not supported")
    refused(tmp_path, "load_folder")
    with pytest.raises(FileNotFoundError):
        read_cloud(tmp_path / "absent.xyz")
