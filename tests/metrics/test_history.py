from nblaunch.metrics.history import EarlierSteps, joined_points


def joined(own, earlier, name="loss", **steps):
    part = EarlierSteps(**{"start": 0, "end": 100, "done": 100, "reached": 200, **steps})
    own, earlier = {name: dict.fromkeys(own, 2)}, {name: dict.fromkeys(earlier, 1)}
    points = joined_points(own, [(earlier, part)]).get(name, {})
    return [step for step, value in points.items() if value == 1]


def test_the_checkpoints_own_step_is_history_only_if_the_loop_counts_from_1():
    assert joined([], [0, 50, 100, 150]) == [0, 50]
    assert joined([], [50, 100, 150]) == [50, 100]
    assert joined([], [0, 50, 100, 150], "eval_loss") == [0, 50, 100]


def test_points_after_the_checkpoint_stay_out_when_the_next_job_logs_less_often():
    assert joined([150], range(90, 200, 10)) == [90, 100]


def test_a_metric_by_epoch_is_cut_where_the_next_job_goes_on():
    assert joined([], [1, 2, 3, 4], "eval_loss") == []
    assert joined([3], [1, 2, 3, 4], "eval_loss") == [1, 2]
    assert joined([], [1, 2], "eval_loss", reached=100) == [1, 2]


def test_a_checkpoint_that_is_numbered_by_epoch_is_cut_at_the_optimizers_step():
    assert joined([150], [50, 100, 150], end=2) == [50, 100]


def test_one_metric_under_two_names_is_one_curve():
    part = EarlierSteps(0, 1, 1, 1)
    earlier = {"train/loss": {1: 3.0}, "acc": {1: 0.5}}
    assert joined_points({"loss": {2: 2.0}}, [(earlier, part)]) == {
        "loss": {1: 3.0, 2: 2.0},
        "acc": {1: 0.5},
    }
