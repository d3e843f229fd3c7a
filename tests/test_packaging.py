"""The wheel, used away from the checkout."""

import shutil
import zipfile

import rope_patch
from tests.support import process


def test_the_wheel_holds_the_package_alone_and_runs_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(process.ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    process.python("-m", "build", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path, PYTHONPATH="")
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in packed} == {"rope_patch", f"rope_patch-{rope_patch.__version__}.dist-info"}
    assert packed >= {path.relative_to(source).as_posix() for path in (source / "rope_patch").rglob("*.py")}
    assert "rope_patch/_cli/faults.json" in packed

    process.python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (tmp_path / "where.py").write_text("import rope_patch; print(rope_patch.__file__, rope_patch.status().applied)")
    done = process.python(site / "bin/rope-patch", "run", "where.py", cwd=tmp_path, PYTHONPATH=str(site))
    assert done.stdout == f"{site}/rope_patch/__init__.py True\n"
