"""The verdicts at the top of a report: of a comparison, of a sweep, and of each server that was watched."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median

from hbmtop.base.units import count, duration, percent, rate
from hbmtop.monitor.codes import is_cause, rank
from hbmtop.monitor.point import Point
from hbmtop.outputs.report.compare import Change, Comparison
from hbmtop.outputs.report.digest import Digest, Episode, History
from hbmtop.outputs.report.settings import LOAD, describe, varying
from hbmtop.outputs.verdict import Verdict, sentence
from hbmtop.predictor.ranges import Range, slow_below

_ALARMS = {"down": "critical", "stalled": "critical", "kv_full": "warning", "slow": "warning", "stale": "warning"}
_LABELS = {"critical": "CRIT", "warning": "WARN"}
_NOT_MEASURED = {"invalid": "invalid", "failed": "failed", "does_not_fit": "did not fit"}
_DETAILS = 3


def clock(time: str) -> str:
    """2026-01-31T03:00:00.250Z as 2026-01-31 03:00:00."""
    return time[:19].replace("T", " ")


def signed(share: float) -> str:
    return f"{round(share, 3) + 0:+.1%}"


def verdicts_of(digest: Digest) -> list[Verdict]:
    """Worst first. In a run, servers are started and stopped on purpose, so its points speak for them."""
    alarms = [episode for episode in digest.episodes if episode.finding.severity != "info"]
    if digest.points:
        found, others = [_of_points(digest.points)], alarms
    else:
        found = [
            _of_server(one, [each for each in alarms if each.finding.url == one.server.url]) for one in digest.histories
        ]
        others = [each for each in alarms if each.finding.url not in {verdict.url for verdict in found}]
    if others:
        severity = max((episode.finding.severity for episode in others), key=rank)
        headline, *details = _telling(others)
        found.append(Verdict(_LABELS[severity], severity, None, headline, tuple(details)))
    if not found:
        gpus = count(len(digest.frames[-1].gpus), "GPU")
        found.append(
            Verdict("NO SERVER", None, None, f"{gpus} and no warning; with no server, speed is not judged", ())
        )
    return sorted(found, key=lambda verdict: -max(0, rank(verdict.severity)))


def _telling(episodes: Iterable[Episode]) -> list[str]:
    """The findings that explain most, each once however often it came back."""
    by_subject: dict[object, list[Episode]] = {}
    for episode in episodes:
        by_subject.setdefault((episode.finding.code, episode.finding.url, episode.finding.gpu), []).append(episode)

    def weight(episode: Episode) -> tuple[int, bool, float]:
        return rank(episode.finding.severity), is_cause(episode.finding), episode.duration_s

    groups = sorted(by_subject.values(), key=lambda group: max(map(weight, group)), reverse=True)
    lines = []
    for group in groups[:_DETAILS]:
        times = f" in {len(group):,} spells" if len(group) > 1 else ""
        when = f"{duration(sum(each.duration_s for each in group))}{times}, from {clock(group[0].start.time)}"
        lines.append(f"{sentence(max(group, key=weight).finding)} ({when})")
    return lines + _more(len(groups) - _DETAILS, "on the timeline")


def _more(amount: int, where: str) -> list[str]:
    return [f"And {amount:,} more {where}."] if amount > 0 else []


def _figures(history: History, *statuses: str) -> str:
    """Mean rates over the time under load, in these statuses or in all."""
    loaded = [each for each in history.readings if each.tokens_per_s and (not statuses or each.status in statuses)]
    judged = [each for each in loaded if each.speed and each.expected_tokens_per_s]
    used = judged or loaded
    if not (seconds := sum(each.span_s for each in used)):
        return ""
    measured = sum((each.tokens_per_s or 0) * each.span_s for each in used) / seconds
    if not (expected := sum((each.expected_tokens_per_s or 0) * each.span_s for each in judged) / seconds):
        return f"{rate(measured)} tokens/s, with no expected value"
    return f"{rate(measured)} tokens/s, expected {rate(expected)} ({percent(measured / expected)})"


def _of_server(history: History, episodes: list[Episode]) -> Verdict:
    url, watched = history.server.url, duration(history.seconds())
    details = _telling(episodes)
    severity = max((episode.finding.severity for episode in episodes), key=rank, default=None)
    alarms = [status for status in _ALARMS if status in history.first_seen]
    if not alarms:
        calm = [status for status in ("ok", "busy") if status in history.first_seen]
        status = max(calm, key=history.seconds) if calm else "unknown" if _figures(history) else _unloaded(history)
        figures = _figures(history) or "no output"
        return Verdict(
            _LABELS.get(severity or "", status.upper()),
            severity,
            url,
            f"{history.name}, over {watched}: {figures}",
            tuple(details),
        )
    # The label goes to the status that lasted longest: a restart of seconds must not hide a slow night.
    worst = max(alarms, key=history.seconds)
    spells = " and ".join(
        f"{each.replace('_', ' ').replace('kv', 'KV')} for {duration(history.seconds(each))}" for each in alarms
    )
    figures = _figures(history, worst) if worst in ("slow", "kv_full") else ""
    headline = f"{history.name}: {spells} of {watched}{f', at {figures}' if figures else ''}"
    details.append(
        f"First at {clock(history.first_seen[worst])}. Its status at the end was {history.readings[-1].status}."
    )
    severity = max([severity, *(_ALARMS[status] for status in alarms)], key=rank)
    return Verdict(worst.replace("_", " ").upper(), severity, url, headline, tuple(details))


def _unloaded(history: History) -> str:
    return next((status for status in ("idle", "starting") if status in history.first_seen), "unknown")


def speed_of(point: Point) -> float | None:
    """Measured over expected."""
    if point.tokens_per_s is None or not point.expected_tokens_per_s:
        return None
    return point.tokens_per_s / point.expected_tokens_per_s


def standing(point: Point) -> str:
    """How a point compares with the prediction, or why it does not count."""
    if point.status != "ok":
        return _NOT_MEASURED[point.status]
    measured, expected, speed = point.tokens_per_s or 0, point.expected_tokens_per_s, speed_of(point)
    if point.roof_tokens_per_s and measured > point.roof_tokens_per_s:
        return "above the roof"
    if speed is None or not expected:
        return "no expected value"
    low, high = (
        (bound or expected) / expected for bound in (point.expected_low_tokens_per_s, point.expected_high_tokens_per_s)
    )
    if speed < slow_below(Range(low, high, bool(point.extrapolated))):
        return "slow"
    return "below the range" if speed < low else "above the range" if speed > high else "in range"


def _of_points(points: Sequence[Point]) -> Verdict:
    names = varying(points) or list(LOAD)
    standings = Counter(map(standing, points))
    valid = [point for point in points if point.status == "ok" and point.tokens_per_s is not None]
    judged = sorted((point for point in valid if speed_of(point) is not None), key=lambda point: speed_of(point) or 0)
    tally = ", ".join(f"{amount:,} {word}" for word, amount in standings.most_common())
    details = [f"{count(len(points), 'point')}: {tally}."]
    if not valid:
        reasons = list(dict.fromkeys(point.reason for point in points if point.reason))[:_DETAILS]
        return Verdict("NO RESULT", "warning", None, "No point gave a valid measurement", (*details, *reasons))
    short = [point for point in judged if standing(point) in ("slow", "below the range")]
    details += [f"{_point_line(point, names)}: {standing(point)}." for point in short[:_DETAILS]]
    details += _more(len(short) - _DETAILS, "in the table of points")
    details.append(f"Fastest: {_point_line(max(valid, key=lambda point: point.tokens_per_s or 0), names)}.")
    if standings["above the roof"]:
        headline = f"{count(standings['above the roof'], 'point')} beat the roof, so the setup given must be wrong"
        return Verdict("WARN", "warning", None, headline, tuple(details))
    if not judged:
        return Verdict("UNKNOWN", None, None, "Measured, with no expected value to judge by", tuple(details))
    typical = f"{percent(median(speed_of(point) or 0 for point in judged))} of expected at the median"
    if standings["slow"]:
        return Verdict(
            "SLOW",
            "warning",
            None,
            f"Slow at {standings['slow']:,} of {count(len(judged), 'point')}; {typical}",
            tuple(details),
        )
    # One healthy point in ten falls under an 80% range, so a few there are no sign of a fault.
    if 2 * len(short) > len(judged):
        return Verdict(
            "LOW",
            "info",
            None,
            f"Below the expected range, but not by enough to call it slow: {typical}",
            tuple(details),
        )
    if standings["failed"] or standings["invalid"]:
        return Verdict(
            "PARTIAL", "info", None, f"As fast as it should be where the points are valid: {typical}", tuple(details)
        )
    return Verdict("OK", None, None, f"As fast as it should be: {typical}", tuple(details))


def _point_line(point: Point, names: Sequence[str]) -> str:
    expected = f", expected {rate(point.expected_tokens_per_s)} ({percent(speed_of(point))})" if speed_of(point) else ""
    return f"{describe(point, names)} gave {rate(point.tokens_per_s)} tokens/s{expected}"


def verdict_of_comparison(comparison: Comparison, changed: Sequence[str], mixed: bool) -> Verdict:
    """`changed` names what differs in the setup; `mixed` is true where only one recording is simulated."""
    details = [
        f"Changed: {'; '.join(changed[:5])}{'; and more' if len(changed) > 5 else ''}."
        if changed
        else "The recorded setup is the same."
    ]
    details += ["One recording is simulated and the other is not: this says nothing about real hardware."] * mixed
    changes = comparison.at_equal_load
    basis = "at equal load"
    if not changes and comparison.against_expected:
        changes, basis = comparison.against_expected, "against the expected speed (the two share no load)"
    if not changes:
        headline = "The recordings have no load in common, so their speeds cannot be compared"
        return Verdict(
            "UNKNOWN", None, None, headline, (*details, "Run the same batch and lengths in both, or record for longer.")
        )
    readings = Counter(each.reading for each in changes)
    if len(changes) > 1:
        details.append(
            f"{len(changes):,} comparisons: {', '.join(f'{n:,} {word}' for word, n in readings.most_common())}."
        )
    real = [each for each in changes if each.reading in ("faster", "slower")]
    largest = max(real or changes, key=lambda each: abs(each.share))
    details.append(f"{'Largest: ' if len(changes) > 1 else ''}{_change_line(largest)}.")
    if not real and readings["within noise"]:
        return Verdict("SAME", None, None, f"B differs from A by no more than the noise, {basis}", tuple(details))
    if not real:
        return Verdict(
            "UNKNOWN",
            None,
            None,
            f"B differs from A by {_extent(changes)} {basis}, with too few cycles to know the noise",
            tuple(details),
        )
    if readings["faster"] and readings["slower"]:
        return Verdict(
            "MIXED",
            "warning",
            None,
            f"B is faster than A in places and slower in others: {_extent(real)} {basis}",
            tuple(details),
        )
    word, part = real[0].reading, f" in {len(real):,} of {len(changes):,} comparisons" * (len(real) < len(changes))
    headline = f"B is {word} than A{part}: {_extent(real)} {basis}, which is more than the noise"
    return Verdict(word.upper(), "warning" if word == "slower" else None, None, headline, tuple(details))


def _extent(changes: Sequence[Change]) -> str:
    shares = sorted(each.share for each in changes)
    return " to ".join(dict.fromkeys((signed(shares[0]), signed(shares[-1]))))


def _change_line(change: Change) -> str:
    noise = "" if change.noise is None else f", noise ±{change.noise:.1%}"
    speeds = f"from {rate(change.before)} to {rate(change.after)} {change.unit}"
    return f"{change.load}: {speeds} ({signed(change.share)}{noise})"
