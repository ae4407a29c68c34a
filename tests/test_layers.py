import ast
from pathlib import Path

import pyro_mtgp

LAYERS = ["devices", "checks", "algebra", "kernels", "processes", "likelihoods", "inference", "workflow"]


def test_imports_point_downward_and_the_algebra_has_no_pyro():
    files = list(Path(pyro_mtgp.__file__).parent.glob("*/*.py"))
    assert {path.parent.name for path in files} == set(LAYERS[2:])
    for path in files:
        source = path.read_text()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert LAYERS.index(node.module.split(".")[0]) < LAYERS.index(path.parent.name), path
        assert path.parent.name != "algebra" or not ("import pyro" in source or "from pyro" in source), path
