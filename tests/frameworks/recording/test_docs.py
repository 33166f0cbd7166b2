import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs" / "diagnosis-torch-jax.md"


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE.read_text(), flags=re.DOTALL), ids=range(3))
@pytest.mark.slow
def test_the_examples_run(servers, tmp_path, code):
    result = servers("jax" if "import jax" in code else "torch").run(tmp_path, code, watched=False)
    assert result.status == 0, result.stderr
