import random

import networkx
import pytest

from autopar.errors import ScheduleError
from autopar.schedules import Costs, Kind, Schedule, build, forward_only, lower, simulate
from autopar.schedules.messages import other_end, receive_for
from tests.schedules.reference import random_table

# Forward, input gradient and weight gradient. The last are those of arXiv 2401.10241 for 8 ranks.
TIMES = [(1, 1, 1), (3, 4, 2), (18.522, 18.086, 9.337)]


def timeline(name, ranks, chunks, microbatches, times, transfer=0.0):
    costs = Costs.uniform(ranks * chunks, *(seconds / chunks for seconds in times), transfer)
    return simulate(build(name, ranks, chunks, microbatches, costs), costs)


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_published_bubbles(ranks, times):
    forward, inputs, weights = times
    whole = (ranks - 1) * sum(times)
    for microbatches in ranks, 2 * ranks + 1, 3 * ranks:
        for name, chunks, bubble in [
            ("fthenb", 1, whole),
            ("1f1b", 1, whole),
            ("vpp", 2, whole / 2),
            ("vpp", 3, whole / 3),
            ("zb-h1", 1, (ranks - 1) * (forward + inputs - weights)),
        ]:
            seconds = timeline(name, ranks, chunks, microbatches, times).seconds
            assert seconds == pytest.approx(microbatches * sum(times) + bubble), (name, microbatches)


@pytest.mark.parametrize("ranks", range(1, 9))
def test_zb_v_never_idles_between_its_first_and_last_action(ranks):
    for microbatches in range(2 * ranks - 1, 25):
        spans = timeline("zb-v", ranks, 2, microbatches, (2, 2, 2)).spans
        for rank in range(ranks):
            own = [span for span in spans if span.rank == rank]
            assert own[-1].end - own[0].start == 6 * microbatches


def test_the_bubble_rates_of_the_zero_bubble_paper():
    assert timeline("1f1b", 8, 1, 24, TIMES[-1], transfer=0.601).bubble == pytest.approx(0.243, abs=5e-4)
    assert timeline("zb-h1", 8, 1, 24, TIMES[-1], transfer=0.601).bubble <= 0.159


def test_peak_memory():
    costs = Costs.uniform(4, activation_bytes=10, weight_gradient_bytes=3)
    for microbatches in 4, 40:
        assert simulate(build("1f1b", 4, 1, microbatches), costs).peak_bytes == (40, 30, 20, 10)
        assert simulate(build("fthenb", 4, 1, microbatches), costs).peak_bytes == (10 * microbatches,) * 4
        assert simulate(forward_only(build("fthenb", 4, 1, microbatches)), costs).peak_bytes == (10,) * 4
    deferred = Schedule(["0F0 0I0 0F1 0I1 0F2 0B2 0W0 0W1"])
    assert simulate(deferred, Costs.uniform(1, activation_bytes=10, weight_gradient_bytes=3)).peak_bytes == (16,)


def test_times_are_the_longest_paths_of_the_dependency_graph():
    generator = random.Random(5)
    for _ in range(100):
        schedule = random_table(generator)
        owners = schedule.stage_ranks
        forward, inputs, weights = ([generator.randint(1, 9) for _ in owners] for _ in range(3))
        costs = Costs(forward, inputs, weights, 2, forward, forward)
        seconds = {"F": forward, "I": inputs, "W": weights, "B": [a + b for a, b in zip(inputs, weights)]}
        actions = [action for row in schedule.rows for action in row]
        graph = networkx.DiGraph()
        for row in schedule.rows:
            networkx.add_path(graph, row, delay=0)
        for action in actions:
            offset, kinds = (-1, "F") if action.kind is Kind.F else (1, "" if action.kind is Kind.W else "BI")
            for kind in kinds:
                source = action._replace(stage=action.stage + offset, kind=Kind(kind))
                if source in graph:
                    graph.add_edge(source, action, delay=2 * (owners[source.stage] != owners[action.stage]))
        ends = {}
        for action in networkx.topological_sort(graph):
            start = max((ends[source] + edge["delay"] for source, edge in graph.pred[action].items()), default=0)
            ends[action] = start + seconds[action.kind][action.stage]
        busy = sum(seconds[action.kind][action.stage] for action in actions)
        result = simulate(schedule, costs)
        assert {span.action: span.end for span in result.spans} == ends
        assert result.seconds == max(ends.values())
        assert result.bubble == pytest.approx(1 - busy / schedule.ranks / result.seconds)

        # Lowered, a message is a node too: after all that precedes its two ends, and before what needs its data.
        lowered = lower(schedule, gathers=True)
        graph = networkx.DiGraph((a, b) for a, b, delay in graph.edges(data="delay") if not delay)
        for row in lowered.rows:
            computed = queued = None
            for action in (action for action in row if action.microbatch is not None):
                if action.kind in seconds:
                    need = receive_for(action, owners)
                    graph.add_node(computed := action)
                    graph.add_edges_from([(other_end(need), action)] if need else [])
                else:
                    message = action if action.kind.startswith("SEND") else other_end(action)
                    graph.add_edges_from((before, message) for before in (computed, queued) if before)
                    queued = message
        for action in networkx.topological_sort(graph):
            start = max((ends[source] for source in graph.pred[action]), default=0)
            ends[action] = start + (seconds[action.kind][action.stage] if action.kind in seconds else 2)
        assert {span.action: span.end for span in simulate(lowered, costs).spans} == {a: ends[a] for a in actions}


def test_a_late_receive_delays_its_transfer():
    early, late = (
        Schedule(["0F0 0SEND_F0 0F1 0SEND_F1", row])
        for row in ("1RECV_F0 1RECV_F1 1F0 1F1", "1RECV_F0 1F0 1RECV_F1 1F1")
    )
    assert [simulate(table, Costs.uniform(2, transfer=0.5)).seconds for table in (early, late)] == [3.5, 4.0]


def test_a_late_send_delays_its_receiver():
    late = Schedule(["0F0 0F1 0SEND_F0 0SEND_F1", "1RECV_F0 1RECV_F1 1F0 1F1"])
    assert simulate(late, Costs.uniform(2, transfer=0.5)).seconds == 4.5


def test_free_stages_have_no_bubble():
    costs = Costs.uniform(2, 0, 0, 0, activation_bytes=0)
    result = simulate(build("zb-h1", 2, 1, 3, costs), costs)
    assert (result.seconds, result.bubble, result.peak_bytes) == (0, 0, (0, 0))


@pytest.mark.parametrize("field", ["forward", "transfer", "activation_bytes"])
@pytest.mark.parametrize("value", [-1, float("nan")])
def test_senseless_costs_are_refused(field, value):
    with pytest.raises(ScheduleError, match=field):
        Costs.uniform(2, **{field: value})
