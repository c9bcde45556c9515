"""Reads the file of a window that looked at values and data flow."""

from pathlib import Path

import msgspec

from stepscope.contract.layout import PaddedBatch
from stepscope.ingest import inspection as model
from stepscope.ingest.formats.run.records import InspectionFile


def read_inspection(file: Path, window: int, shift_ns: int) -> model.Inspection:
    """`shift_ns` brings torch's times onto the run's clock."""
    seen = msgspec.json.decode(file.read_bytes(), type=InspectionFile)
    try:
        operators = [
            model.InspectedOperator(
                start + shift_ns,
                end + shift_ns,
                seen.names[name],
                arguments,
                sequence,
                [(address, tensor, seen.shapes[shape], size) for address, tensor, shape, size in inputs],
                hidden,
            )
            for start, end, name, arguments, sequence, inputs, hidden in seen.operators
        ]
        padding = [PaddedBatch(*row) for row in seen.padding]
        if not all(
            0 < each.longest <= each.shape[each.axis] and each.longest <= each.real <= each.sequences * each.longest
            for each in padding
        ):
            raise ValueError("a batch's lengths do not fit its shape")
    except IndexError:
        raise ValueError("a row names an operator, a shape or an axis that is not listed") from None
    return model.Inspection(
        window=window,
        operators=operators,
        nodes=[
            model.InspectedNode(time + shift_ns, sequence, addresses, span and (span[0] + shift_ns, span[1] + shift_ns))
            for time, sequence, addresses, span in seen.nodes
        ],
        allocations=[model.BlockChange(row[0] + shift_ns, *row[1:]) for row in seen.allocations],
        samples=[model.ValueSample(row[0] + shift_ns, row[1], row[2:4], *row[4:]) for row in seen.samples],
        returns=[model.InspectedReturn(*row) for row in seen.returns],
        padding=padding,
        step_ends=sorted(seen.step_ends),
        unseen_reads=seen.unseen_reads,
        sees_every_read=seen.sees_every_read,
        inputs_overlap=seen.inputs_overlap,
        on_gpu=seen.on_gpu,
        free_bytes=seen.free_bytes,
    )
