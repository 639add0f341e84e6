"""Random tables, and a naive player of lowered tables that shares no logic with the package."""

from collections import defaultdict

import networkx

from autopar.schedules import NAMES, Action, Kind, Schedule, chunk_counts, lower
from autopar.schedules.messages import receive_for


def shapes(ranks, chunks):
    """Every (name, ranks, chunks) that applies."""
    return [(name, p, v) for name in NAMES for p in ranks for v in chunks if v in chunk_counts(name)]


def random_table(random):
    """A sound table with any stage-to-rank map: micro-batches advance in random order, and split at random."""
    ranks = random.randint(1, 4)
    owners = [*range(ranks), *random.choices(range(ranks), k=random.randint(0, 4))]
    random.shuffle(owners)
    chains = []
    for microbatch in range(random.randint(1, 5)):
        chain = [Action(stage, Kind.F, microbatch) for stage in range(len(owners))]
        chains.append(chain + [a._replace(kind=random.choice([Kind.B, Kind.I])) for a in reversed(chain)])
    rows = [[] for _ in range(ranks)]
    while chains := [chain for chain in chains if chain]:
        action = random.choice(chains).pop(0)
        rows[owners[action.stage]].append(action)
        if action.kind is Kind.I:
            chains.append([action._replace(kind=Kind.W)])
    return Schedule(rows)


def finishes_when_messages_block(schedule):
    """Whether the rows, with each SEND and its RECV made one event, have no cycle."""

    def event(stage, kind, microbatch):
        if kind.startswith("RECV"):
            return stage + (-1 if kind.endswith("F") else 1), kind.replace("RECV", "SEND"), microbatch
        return stage, str(kind), microbatch

    graph = networkx.DiGraph()
    for row in schedule.rows:
        networkx.add_path(graph, [event(*action) for action in row if action.microbatch is not None])
    return networkx.is_directed_acyclic_graph(graph)


def with_early_receives(schedule):
    """Each receive posted two ahead of its use. That is sound only where a posted message never blocks."""
    rows = []
    for row in lower(schedule).rows:
        receives, rest, posted = [a for a in row if a.kind.startswith("RECV")], [], 0
        needs = [receive_for(action, schedule.stage_ranks) for action in row]
        for index, action in enumerate(row):
            wanted = [receives.index(need) + 1 for need in needs[index:] if need][: 2 + bool(needs[index])]
            if action.kind in "FBIW" and max(wanted, default=0) > posted:
                rest, posted = rest + receives[posted : max(wanted)], max(wanted)
            rest += [] if action in receives else [action]
        rows.append(rest)
    return Schedule(rows)


def plays(schedule):
    """Whether every rank reaches its end with the right data, over channels that match by position alone."""
    owners, last = schedule.stage_ranks, schedule.stages - 1
    sent, posts, tickets = defaultdict(list), defaultdict(int), {}
    done, gathered = set(), set()

    def arrived(source, stage, direction, microbatch):
        if owners[source] == owners[stage]:
            return (source, direction, microbatch) in done
        if (stage, direction, microbatch) not in tickets:
            return False
        ticket = tickets[stage, direction, microbatch]
        return sent[owners[source], owners[stage]][ticket : ticket + 1] == [(source, direction, microbatch)]

    def run(stage, kind, microbatch):
        direction = "B" if kind == "I" else kind[-1]
        onward = 1 if direction == "F" else -1
        if kind in ("UNSHARD", "RESHARD"):
            if (stage in gathered) != (kind == "RESHARD"):
                return False
            gathered.symmetric_difference_update({stage})
        elif kind.startswith("SEND"):
            if (stage, direction, microbatch) not in done:
                return False
            sent[owners[stage], owners[stage + onward]].append((stage, direction, microbatch))
        elif kind.startswith("RECV"):
            pair = owners[stage - onward], owners[stage]
            tickets[stage, direction, microbatch] = posts[pair]
            posts[pair] += 1
        else:
            if schedule.gathers and stage not in gathered:
                return False
            if kind != "F" and (stage, "B" if kind == "W" else "F", microbatch) not in done:
                return False
            source = stage - onward
            if kind != "W" and 0 <= source <= last and not arrived(source, stage, direction, microbatch):
                return False
            done.add((stage, direction, microbatch))
        return True

    rows = [list(reversed(row)) for row in schedule.rows]
    while any(rows):
        before = sum(map(len, rows))
        for row in rows:
            while row and run(*row[-1]):
                row.pop()
        if sum(map(len, rows)) == before:
            return False
    return not gathered
