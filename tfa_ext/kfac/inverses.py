"""Spreads the eigendecompositions over the updates of one period."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfa_ext.kfac.blocks import GradientBlock, LayerBlock, State
from tfa_ext.kfac.structures import decompose

_JOBS_PER_TURN = 2  # a decomposition uses one core, so two take little longer than one
_MAX_JOB_WORK = 512**3  # a block-diagonal factor is cut into jobs of about this much

Units = Mapping[str, tf.Tensor]  # by factor: a column U, if it is decomposed as UAU


class Job(NamedTuple):
    """The decomposition of one factor, or of a run of its diagonal blocks."""

    block: LayerBlock | GradientBlock
    name: str
    run: slice | None
    work: int


def list_jobs(blocks: Sequence[LayerBlock | GradientBlock]) -> list[Job]:
    """Returns every decomposition, the dearest first."""
    jobs = []
    for block in blocks:
        for name, shape in block.matrix_shapes.items():
            work = shape[-1] ** 3
            if len(shape) == 2:
                jobs.append(Job(block, name, None, work))
                continue
            stride = max(1, _MAX_JOB_WORK // work)
            for start in range(0, shape[0], stride):
                stop = min(start + stride, shape[0])
                jobs.append(Job(block, name, slice(start, stop), work * (stop - start)))
    return sorted(jobs, key=lambda job: -job.work)


def share_out(jobs: Sequence[Job], period: int) -> list[list[int]]:
    """Returns the indices of the jobs due at each of the first turns of a period."""
    turns: list[list[int]] = [[] for _ in range(min(period, -(-len(jobs) // _JOBS_PER_TURN)))]
    for start in range(0, len(jobs), _JOBS_PER_TURN):
        lightest = min(turns, key=lambda turn: sum(jobs[index].work for index in turn))
        lightest.extend(range(start, min(start + _JOBS_PER_TURN, len(jobs))))
    return turns


def refresh(jobs: Sequence[Job], period: int, state: State) -> None:
    """Runs the jobs whose turn it is. Nothing is due before the factors hold a batch."""
    turns = share_out(jobs, period)
    has_factors = state["factor_updates"] > 0
    turn = tf.where(has_factors, state["refreshes"] % period, len(turns))
    branches = [functools.partial(_run_jobs, jobs, due, state, {}) for due in [*turns, []]]
    tf.switch_case(tf.cast(turn, tf.int32), branches)  # a turn out of range takes the last
    state["refreshes"].assign_add(tf.cast(has_factors, tf.int64))


def run_all(jobs: Sequence[Job], state: State, units: Units) -> None:
    _run_jobs(jobs, list(range(len(jobs))), state, units)


def _run_jobs(jobs: Sequence[Job], due: Sequence[int], state: State, units: Units) -> tf.Tensor:
    if due:
        succeeded = tf.stack([_run_job(jobs[index], state, units) for index in due])
        indices = [[index] for index in due]
        for name, on_success, on_failure in [
            ("decomposed_at", state["step"] + 1, tf.gather(state["decomposed_at"], due)),
            ("decomposition_streaks", 0, tf.gather(state["decomposition_streaks"], due) + 1),
        ]:
            updates = tf.where(succeeded, tf.cast(on_success, tf.int64), on_failure)
            state[name].assign(tf.tensor_scatter_nd_update(state[name], indices, updates))
    return tf.constant(True)


def _run_job(job: Job, state: State, units: Units) -> tf.Tensor:
    """Stores the decomposition if it is finite, and keeps the last good one otherwise."""
    matrix, unit = job.block.matrix(state, job.name), units.get(job.name)
    if job.run is not None:
        matrix, unit = matrix[job.run], None if unit is None else unit[job.run]
    if unit is not None:
        matrix *= unit * tf.linalg.matrix_transpose(unit)
    is_finite = tf.reduce_all(tf.math.is_finite(matrix))
    values, vectors = decompose(tf.where(is_finite, matrix, 0.0))
    vectors = vectors if unit is None else unit * vectors
    succeeded = is_finite & tf.math.is_finite(tf.reduce_sum(values) + tf.reduce_sum(vectors))
    for suffix, new in [("values", values), ("vectors", vectors)]:
        variable = state[f"{job.name}/{suffix}"]
        old = tf.convert_to_tensor(variable)
        if job.run is None:
            variable.assign(tf.where(succeeded, new, old))
        else:
            kept = tf.where(succeeded, new, old[job.run])
            variable.assign(tf.concat([old[: job.run.start], kept, old[job.run.stop :]], 0))
    return succeeded
