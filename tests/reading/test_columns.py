"""The columns that the terminal and the report share name their keys as text, which mypy cannot check."""

from stepscope.analyses.kernels import KernelRow
from stepscope.analyses.modules import ModuleRow
from stepscope.analyses.operators import OperatorRow
from stepscope.contract.results import columns_of
from stepscope.output.columns import FIGURES


def test_every_shared_column_is_a_key_of_some_row():
    assert set(FIGURES) <= {key for row_type in (OperatorRow, ModuleRow, KernelRow) for key in columns_of(row_type)}
