"""Carry out a run: everything that can refuse comes first, and everything that was started or changed is undone."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from hbmtop.base.errors import HbmtopError, UsageError
from hbmtop.base.text import inert, say
from hbmtop.base.units import count, duration
from hbmtop.cli.live import show, stop_on_signals
from hbmtop.cli.run_plan import Plan, plan_own_servers, plan_running_servers
from hbmtop.cli.run_request import Request
from hbmtop.collectors.http import HttpError
from hbmtop.collectors.nvml import read_gpus
from hbmtop.collectors.vllm_flags import flags_text
from hbmtop.monitor.baseline import Baseline, BaselineBuilder, load_baseline
from hbmtop.monitor.controls import Controls
from hbmtop.monitor.frame import Finding, Frame
from hbmtop.monitor.monitor import Monitor
from hbmtop.monitor.point import Point
from hbmtop.monitor.recorder import Recorder
from hbmtop.monitor.session import Session
from hbmtop.monitor.sources import Sources
from hbmtop.outputs.run_summary import render_plan, render_summary, summary_dict
from hbmtop.workloads import leftovers
from hbmtop.workloads.clocks import Clocks
from hbmtop.workloads.experiment import Experiment
from hbmtop.workloads.generator import allow_connections
from hbmtop.workloads.grid import CLOCK_AXES, flag, varying
from hbmtop.workloads.plan import Stage, planned_point, predicted_s, without
from hbmtop.workloads.resume import finished_points

# These would end the process too, and leave vLLM running.
_OTHER_FATAL_SIGNALS = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


class _RunSession(Session):
    """Ends with one more frame, taken after the load has stopped, so that the last point is shown and recorded."""

    def __init__(self, monitor: Monitor, experiment: Experiment, builder: BaselineBuilder | None) -> None:
        super().__init__(monitor, on_frame=self._observe)
        self._experiment, self._builder = experiment, builder
        self._ticking = threading.Lock()  # after `q`, the screen's thread may still be inside a tick
        self.ended = False

    def _observe(self, frame: Frame) -> None:
        self._experiment.observe(frame)
        if self._builder and self._experiment.loading:
            self._builder.add(frame)

    def frames(self) -> Iterator[Frame]:
        paced = super().frames()
        while True:
            with self._ticking:
                frame = next(paced, None)
            if frame is None:
                break
            yield frame
        if last := self._last_frame():
            yield last

    def _last_frame(self) -> Frame | None:
        with self._ticking:
            if self.ended:
                return None
            self._experiment.finish()
            self.ended = True
            return self._pass_on(self.monitor.tick())

    def swap_recorder(self, recorder: Recorder | None) -> None:
        if self._stopped.is_set():
            self._last_frame()
        super().swap_recorder(recorder)


@contextmanager
def _as_sigterm(numbers: Sequence[int]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    fatal = [one for one in numbers if on_main_thread and signal.getsignal(one) == signal.SIG_DFL]
    for one in fatal:
        signal.signal(one, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        for one in fatal:
            signal.signal(one, signal.SIG_DFL)


def _tell(text: str) -> None:
    with suppress(OSError):  # the terminal has closed, and the clean-up must go on
        say(text)


def _report(request: Request, text: str) -> None:
    """With --json, standard output holds only frames."""
    print(text, file=sys.stderr if request.view.kind == "json" else sys.stdout, flush=True)


def _plan(request: Request, stack: ExitStack) -> tuple[Plan, Sources]:
    box, sources = None, Sources()
    if request.mock:
        from hbmtop.mock.box import MockBox

        box = stack.enter_context(MockBox(None))
        sources = replace(box.sources, processes=None) if request.urls else box.sources
    if request.urls:
        try:
            return plan_running_servers(request, sources), sources
        except HttpError as error:
            if not (request.dry_run and error.refused):
                raise
            say(f"{error.message} This is the plan for a server that is yet to start.")
    return plan_own_servers(request, sources, box), sources


def _open_clocks(request: Request, plan: Plan, sources: Sources) -> Clocks | None:
    """Only reads."""
    if not request.names_clocks or (request.dry_run and not _has_nvml(sources)):
        return None
    named = [flag(axis) for axis in CLOCK_AXES if request.grid[axis] != (None,)]
    not_allowed = UsageError(
        f"{' and '.join(named)} would change GPU settings.",
        "Add --allow-clock-changes, and run as root. The earlier settings come back when the run ends.",
    )
    allowed = request.allow_clock_changes or request.dry_run
    if not allowed and named != ["--mem-clock"]:  # a memory clock may be in force already
        raise not_allowed
    clocks = Clocks(sources.nvml, plan.gpus, plan.grid, simulated=request.mock)
    if clocks.steps:
        say(clocks.steps)
    if clocks.changes_anything and not allowed:
        raise not_allowed
    return clocks


def _has_nvml(sources: Sources) -> bool:
    try:
        return bool(read_gpus(sources.nvml))
    except HbmtopError:
        return False


def _settings(request: Request, plan: Plan) -> dict[str, Any]:
    """What the recording keeps of the command, under the names of its flags."""
    setup = None if request.urls else plan.stages[0].steps[0].setup
    return {
        "mock": request.mock,
        "url": request.plain_urls,
        "model": setup.model.name if setup else request.model,
        "accelerator": setup.accelerator.key if setup else request.accelerator,
        **{axis: list(values) for axis, values in plan.grid.items()},
        "checkpoint": [f"{precision}={name}" for precision, name in sorted(request.checkpoints.items())],
        "dummy_weights": request.dummy_weights,
        "vllm_flags": flags_text(request.extras.flags),
        "duration": request.duration_s,
        "max_slowdown": request.max_slowdown_pct,
    }


def _earlier_points(request: Request, plan: Plan) -> list[Point]:
    if not (request.resume and request.record):
        return []
    if not request.record.is_file() or not request.record.stat().st_size:
        say(f"There is nothing to resume in {request.record}, so the sweep starts at its first point.")
        return []
    points = finished_points(request.record, _settings(request, plan))
    say(f"Resuming {request.record}: {count(len({point.point for point in points}), 'point')} done.")
    return points


def _checked_baseline(request: Request, stages: Sequence[Stage]) -> Baseline | None:
    baseline = load_baseline(request.baseline) if request.baseline else None
    for setup in {step.setup for stage in stages for step in stage.steps if not step.misfit} if baseline else ():
        if baseline and setup:
            baseline.fit_for(setup, request.mock)
    return baseline


def _describe(request: Request, stages: Sequence[Stage], lines: Sequence[str]) -> str:
    points = [planned_point(step, stage.engines) for stage in stages for step in stage.steps]
    times_s = [predicted_s(point, request.pace) for point in points]
    text = [render_plan(points, times_s, simulated=request.mock, table=request.dry_run), *map(inert, lines)]
    if None not in times_s and not request.pace.open_ended:
        starts = " and the time to start vLLM" if any(stage.setup for stage in stages) and not request.mock else ""
        text.append(f"Predicted time: {duration(sum(filter(None, times_s)))} of load{starts}.")
    return "\n".join(text)


def carry_out(request: Request) -> None:
    request.check()
    left_over = [] if request.mock else leftovers.warnings()
    for warning in left_over:
        say(warning)
    os.environ.update(request.extras.secrets)  # where the monitor and the hub's client look for them
    with ExitStack() as stack:
        plan, sources = _plan(request, stack)
        earlier = _earlier_points(request, plan)
        stages = without(plan.stages, {point.point for point in earlier})
        if not stages:
            _report(request, render_summary(earlier, request.max_slowdown_pct, simulated=request.mock))
            return
        clocks, baseline = _open_clocks(request, plan, sources), _checked_baseline(request, stages)
        description = _describe(request, stages, plan.settle(stages))
        if request.dry_run:
            _report(request, description)
            return
        monitor = Monitor(
            (), sources, discover=False, interval_s=request.interval_s, baseline=baseline, gpm=request.gpm
        )
        stack.callback(monitor.close)
        monitor.set_run(_settings(request, plan))
        for at, warning in enumerate(left_over):
            monitor.set_notice(f"leftover {at}", Finding("leftover", "warning", message=warning))
        _load(request, plan, stages, monitor, clocks, earlier, description)


def _load(
    request: Request,
    plan: Plan,
    stages: Sequence[Stage],
    monitor: Monitor,
    clocks: Clocks | None,
    earlier: Sequence[Point],
    description: str,
) -> None:
    servers = plan.open_servers(monitor)
    allow_connections(max(plan.grid["batch"]) * servers.count * servers.files_a_request)
    tell = _tell if request.view.kind != "tui" else lambda _: None
    experiment = Experiment(
        stages, servers, monitor, request.pace, axes=varying(plan.grid), clocks=clocks, earlier=earlier, tell=tell
    )
    builder = BaselineBuilder() if request.save_baseline else None
    session = _RunSession(monitor, experiment, builder)
    controls = Controls(
        change_batch=None if experiment.is_sweep else experiment.change_batch,
        progress=experiment.progress,
        summary=lambda: summary_dict(experiment.points, request.max_slowdown_pct) if session.ended else {},
    )
    with stop_on_signals(session.stop), _as_sigterm(_OTHER_FATAL_SIGNALS), ExitStack() as undo:
        undo.callback(servers.close)
        if clocks:
            undo.callback(clocks.close)
            for stage in [stage for stage in stages if any(not step.misfit for step in stage.steps)][:1]:
                # Only a change shows whether the driver allows changes, and a refusal has to come before the launch.
                clocks.apply(next(step.case for step in stage.steps if not step.misfit), stage.gpus or plan.gpus)
        if request.record:
            session.recorder = Recorder(request.record, overwrite=request.overwrite, append=request.resume)
        _tell(description)
        undo.callback(_summarize, request, experiment)
        undo.callback(experiment.finish)
        experiment.start(session.stop)
        show(session, request.view, controls)
    _conclude(request, experiment, builder)


def _summarize(request: Request, experiment: Experiment) -> None:
    points = experiment.points
    if experiment.is_sweep or not experiment.failures or len(points) > 1:
        with suppress(OSError):  # the terminal or the pipe has closed
            gap = "\n" * (request.view.kind != "json")
            _report(request, gap + render_summary(points, request.max_slowdown_pct, simulated=request.mock))


def _conclude(request: Request, experiment: Experiment, builder: BaselineBuilder | None) -> None:
    if experiment.error:
        raise experiment.error
    again = " Repeat the command with --resume to run them." if request.record and experiment.is_sweep else ""
    if experiment.is_sweep and experiment.points_left:
        _tell(f"Stopped with {count(experiment.points_left, 'point')} left.{again}")
    failed = [point for point in experiment.points if point.status == "failed"]
    if builder and request.save_baseline and len(failed) < len(experiment.points):
        builder.save(request.save_baseline)
        _tell(f"Saved the baseline to {request.save_baseline}.")
    if failed:
        first = next(iter(experiment.failures), HbmtopError(failed[0].reason or "", "See the server's log."))
        how_many = f"{count(len(failed), 'point')} failed.{again}\n" if experiment.is_sweep else ""
        raise HbmtopError(how_many + first.message, first.hint)
