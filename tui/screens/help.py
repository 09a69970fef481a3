"""Every key and every number."""

from hbmtop.tui.lines import Line, beside, cell, rule, shares, wrap
from hbmtop.tui.state import Screen, State

KEYS = {
    "Keys": {
        "1 to 6": "Overview, Why, Roofline, GPU, Events; Sweep where there is a run",
        "up down": "Choose a row, or scroll; also page up and page down",
        "enter": "Open the chosen server or GPU",
        "tab": "The next server or GPU; shift+tab goes back",
        "left right": "On the roofline, change the chosen setting; 0 undoes all changes",
        "w": "In the events, list warnings only",
        "z": "Plot the last 1, 5 or 15 minutes",
        "r": "Start or stop a recording",
        "s": "Save the last 15 minutes as a recording, with a summary for a ticket",
        "+ -": "Double or halve the batch of a run",
        "t": "Colours for a light or a dark terminal",
        "? esc q": "This help; back; quit",
    },
    "Keys in a replay": {
        "space": "Pause or play",
        "+ -": "Play faster or slower",
        "left right": "10 seconds back or on",
        "[ ]": "5 minutes back or on",
        "{ }": "An hour back or on",
        ", .": "One frame back or on",
        "home end": "The first or the last frame",
        "n p": "The next or the previous warning or Xid",
        "enter": "In the events, go to the chosen one",
    },
}
_NUMBERS = {
    "Speed": {
        "tok/s": "Output tokens a second, from the server's own counter, over 10 s",
        "expected": "What a healthy server gives for the same work, with its 80% range. Idle time and light traffic "
        "never look slow, and prefill is paid for. The percentage is measured over expected",
        "extrapolated": "No public measurement is near this setup, so the range is wider and less sure",
        "roof": "What the datasheet allows for the steps taken, and no healthy server beats. A sweep's best roof is "
        "for the best schedule",
        "per user": "Output tokens a second that one request gets",
        "prompt, prefill": "Prompt tokens computed a second, without those from the prefix cache",
        "TTFT, TPOT": "Mean time to the first token, queueing included; and for each later token",
        "J/token": "Power of the server's GPUs over its output tokens a second",
    },
    "Load": {
        "run, wait": "Requests running, and waiting for a place",
        "KV free": "Room in the server's KV pool: in tokens, and in more requests of the present size",
        "full in": "Time until the pool is full, if it goes on filling as now",
        "context": "Mean tokens that a running request reads in each step",
        "mean prompt": "Mean length of recent prompts, cached tokens included",
        "decode batch": "Mean requests that get a token in one step of one engine",
        "prefix hits": "Share of prompt tokens that came from the prefix cache",
        "drafts kept": "Share of drafted tokens accepted, under speculative decoding",
        "engine busy": "Share of time in which the server had work",
        "engine CPU": "CPU use of the server's busiest process; 100% is one core",
        "CPU throttle": "Share of periods in which the server's cgroup ran out of CPU quota",
        "preemptions": "Requests put aside for lack of KV room, since the server started",
    },
    "A GPU": {
        "the bar": "What HBM holds. vLLM takes nearly all of it at start, so full is normal. A thin line is memory "
        "in use that cannot be split, and dots are free",
        "BW": "Share of peak HBM bandwidth in use, from the GPU's own counters (GPM); ~ marks an estimate",
        "busy": "Share of time in which any kernel ran. One small kernel gives 100%, and so does a hang",
        "mem busy": "Share of time in which memory was read or written. It is not bandwidth",
        "tensor, SMs": "Share of time in which tensor cores are busy, and share of SMs at work, from GPM",
        "mem MHz": "Memory clock. Decoding is mostly bound by memory, so speed falls with it",
        "SM MHz": "Core clock. Heat and the power cap lower it; a brief cap during prefill is normal",
        "held down by": "The driver's reasons for a lower clock: heat, a power cap, the power brake, or a setting",
        "W, cap, °C": "Power draw, the limit in force, and temperature",
        "NVLinks, PCIe": "Links up of all; generation and lanes in use of the most; traffic from and to the host",
        "ECC, Xid": "Memory errors since the driver was loaded; the driver's last error since hbmtop started",
        "rows remapped": "Bad HBM rows that spares have replaced. A pending one waits for a GPU reset",
        "PCIe replays": "Packets sent again; NVLink errors are the like. A count that keeps rising means a bad link",
        "energy, fabric": "Energy since the driver was loaded; whether the GPU has joined the NVSwitch fabric",
        "▲": "A warning names this GPU",
        "-": "No reading, which is not 0. The GPU screen gives the reason",
    },
    "Why, Roofline and Sweep": {
        "step": "One pass through the model. Its parts are predicted; unexplained is the measured time less all of "
        "them, and holds the model's own error",
        "costs": "Output that a fault takes away: the shortfall against expected, or else what the predictor charges",
        "FLOP/byte": "Arithmetic for each byte read from HBM. Left of the ridge memory binds, right of it arithmetic",
        "trail": "Where the live point has been in the last 2 minutes",
        "what if": "Both columns are predictions for a steady load of the lengths shown. Nothing is changed on the box",
        "bound by": "What sets the pace of a step",
        "pool holds": "Requests that fit in the KV pool at their full length; any more wait",
        "ratio": "A point's measured over expected tok/s. Spread is the standard deviation between cycles",
        "KV peak, p99": "The most of the KV pool that a point used; the time that 99% of its requests stayed under",
    },
    "Verdicts": {
        "OK, BUSY, IDLE": "Speed is normal; the same with requests waiting; no requests",
        "SLOW": "Far under expected for its load, or slower than an identical server",
        "KV FULL": "The KV pool is full, so requests wait or are preempted",
        "STALLED": "Requests are running and nothing moves, or a signal has stopped the engine",
        "DOWN, STALE": "The server does not answer; or its readings, or a GPU's, are late. LOST is a GPU that is gone",
        "STARTING": "Its process is there, and has not answered yet",
        "UNKNOWN": "Its speed cannot be judged now, or a fault is suspected and not yet confirmed",
        "WARN, CRIT": "The server is none of these, and has a warning or a critical finding",
        "SIMULATED": "The data comes from the mock, and says nothing of real hardware",
    },
}
_TERM_WIDTH = 16
_COLUMN_WIDTH = 64


class Help(Screen):
    hints = (("↑↓", "scroll"), ("esc", "back"))

    def draw(self, state: State, width: int, height: int) -> list[Line]:
        widths = shares(width, max(1, min(3, width // _COLUMN_WIDTH)), 3)
        sections = [_section(title, terms, widths[0]) for title, terms in (KEYS | _NUMBERS).items()]
        each = sum(map(len, sections)) / len(widths)
        columns: list[list[Line]] = [[] for _ in widths]
        above = 0
        for section in sections:
            columns[int((above + len(section) / 2) / each)] += section
            above += len(section)
        return beside(columns, widths, 3)


def _section(title: str, terms: dict[str, str], width: int) -> list[Line]:
    rows = [line for term, text in terms.items() for line in wrap(text, width, "", [(cell(term, _TERM_WIDTH), "key")])]
    return [rule(title, width), *rows, []]
