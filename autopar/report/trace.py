"""The simulated pipeline timeline as a Chrome trace, for Perfetto or chrome://tracing."""

import json

from autopar.planner.plan import Plan

KINDS = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


def chrome_trace(plan: Plan) -> str:
    timeline = plan.timeline()
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": f"simulated step on {plan.mesh}"}}
    ]
    for rank in sorted({span.rank for span in timeline.spans}):
        events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": f"pp={rank}"}})
    for rank, (stage, kind, microbatch), start, end in timeline.spans:
        when = {"ts": start * 1e6, "dur": (end - start) * 1e6}
        details = {"stage": stage, "microbatch": microbatch}
        events.append({"ph": "X", "name": KINDS[str(kind)], "pid": 0, "tid": rank, **when, "args": details})
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events})
