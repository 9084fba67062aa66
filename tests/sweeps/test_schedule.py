from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.sweeps.payload import PlannedPoint
from nblaunch.sweeps.schedule import StartOrder


def point(id, gpus=(), **options):
    plan = Plan(engine="torchrun", command=[], entry=None, cwd="", gpus=gpus)
    return PlannedPoint(id=id, options=Options(**options), plan=plan)


def queued_at_once(points, max_parallel=64):
    """Those that get a supervisor while no device becomes free."""
    order, queued = StartOrder(points, max_parallel), []
    while first := order.pop(queued, len(queued)):
        queued.append(first)
    return "".join(each.id for each in queued)


def test_one_point_queues_for_each_set_of_devices():
    gpus = [("0",), ("0",), ("1",), ("1",), ("0", "1")]
    assert queued_at_once(list(map(point, "abcde", gpus))) == "ace"
    assert queued_at_once([point(id, hosts=(to,)) for id, to in ("ax", "bx", "cy")]) == "ac"


def test_four_points_wait_in_slurms_queue_unless_fewer_may_start():
    points = [point(id, slurm=True) for id in "abcdef"]
    assert (queued_at_once(points), queued_at_once(points, max_parallel=2)) == ("abcd", "ab")
