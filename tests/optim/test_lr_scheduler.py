import itertools
import pickle

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import optim
from tinygrad_rl.optim import lr_scheduler


def inverse(t):
    return 1 / (1 + t)


#: The arguments of each schedule, and its first step sizes from lr = 12.
CASES = [
    ("LambdaLR", {"lr_lambda": inverse}, [12, 6, 4, 3]),
    ("StepLR", {"step_size": 2, "gamma": 0.5}, [12, 12, 6, 6, 3]),
    ("ExponentialLR", {"gamma": 0.5}, [12, 6, 3, 1.5]),
    ("MultiStepLR", {"milestones": [3, 1], "gamma": 0.5}, [12, 6, 6, 3, 3]),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 3}, [12, 8, 4, 0, 0]),
    ("CosineAnnealingLR", {"T_max": 3, "eta_min": 4}, [12, 10, 6, 4]),
    ("CosineAnnealingLR", {"T_max": 5, "warmup": 2}, [4, 8, 12, 9, 3, 0, 0]),
    ("LinearLR", {"start_factor": 0.0, "total_iters": 3}, [0, 4, 8, 12, 12]),
]
every_schedule = pytest.mark.parametrize(("name", "options", "rates"), CASES)


def make(name, options):
    return getattr(lr_scheduler, name)(optim.SGD([tg.Parameter(0.0)], lr=12), **options)


def run(schedule, steps):
    rates = []
    for _ in range(steps):
        rates += schedule.get_last_lr()
        schedule.step()
    return rates


@every_schedule
def test_each_schedule_gives_its_step_sizes(name, options, rates):
    assert run(make(name, options), len(rates)) == pytest.approx(rates)
    assert [make(name, options).at(t) for t in range(len(rates))] == pytest.approx(rates)


@every_schedule
def test_a_schedule_runs_inside_a_compiled_step(name, options, rates):
    schedule = make(name, options)
    (w,) = schedule.optimizer.params

    @tg.jit
    def step():
        schedule.optimizer.minimize(-w)
        schedule.step()
        return w.detach()

    assert [step().item() for _ in rates] == pytest.approx(np.cumsum(rates))


@every_schedule
def test_a_schedule_resumes_from_a_state_dict_or_a_pickle(name, options, rates):
    schedule, fresh = make(name, options), make(name, options)
    run(schedule, 2)
    fresh.load_state_dict(schedule.state_dict())
    for resumed in (fresh, pickle.loads(pickle.dumps(schedule))):
        assert run(resumed, len(rates) - 2) == pytest.approx(rates[2:])


@pytest.mark.peers
@pytest.mark.parametrize(("name", "options", "rates"), CASES[:-2])
def test_pytorch_gives_the_same_step_sizes(name, options, rates):
    import torch

    opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=12)
    twin = getattr(torch.optim.lr_scheduler, name)(opt, **options)
    assert run(twin, len(rates)) == pytest.approx(rates)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lr_scheduler.StepLR(0.1, 5), "needs an optimizer"),
        (lambda: make("StepLR", {"step_size": 0}), "step_size"),
        (lambda: make("MultiStepLR", {"milestones": 5}), "list of steps"),
        (lambda: make("CosineAnnealingLR", {"T_max": 5, "warmup": 5}), "T_max .* 6 or more"),
        (lambda: make("LambdaLR", {"lr_lambda": 0.5}), "function of the step"),
        (lambda: run(make("LambdaLR", {"lr_lambda": lambda t: 1 - t}), 3), "lr must be"),
        (lambda: make("ExponentialLR", {"gamma": 0.5}).load_state_dict({}), "Missing"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()


def test_a_function_of_the_step_can_index_a_list():
    assert run(make("LambdaLR", {"lr_lambda": [1, 0.5, 0.25].__getitem__}), 2) == [12, 6]


def warm_then_decay():
    opt = optim.SGD([tg.Parameter(0.0)], lr=1)
    return opt, [
        lr_scheduler.LinearLR(opt, 0.1, total_iters=2),
        lr_scheduler.ExponentialLR(opt, 0.5),
    ]


def step_all(schedules):
    for schedule in schedules:
        schedule.step()


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit])
def test_two_schedules_multiply_and_go_on_from_a_step_size_set_by_hand(wrap):
    opt, schedules = warm_then_decay()
    step = wrap(lambda: step_all(schedules))
    step()
    step()
    assert opt.lr == pytest.approx(0.25)
    opt.lr = 3.0
    step()
    assert opt.lr == pytest.approx(1.5)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_combined_schedules_resume_in_whatever_order_they_are_loaded(order):
    (opt, schedules), (fresh_opt, fresh) = warm_then_decay(), warm_then_decay()
    step_all(schedules)
    for k in order:
        [fresh_opt, *fresh][k].load_state_dict([opt, *schedules][k].state_dict())
    step_all(fresh)
    assert fresh_opt.lr == pytest.approx(0.25)


def test_a_state_with_no_step_size_resumes_on_the_schedule():
    schedule = make("ExponentialLR", {"gamma": 0.5})
    schedule.load_state_dict({"steps": np.array(2), "base_lr": np.array(8.0)})
    assert run(schedule, 2) == [2, 1]


def test_a_later_schedule_starts_from_the_step_size_that_it_finds():
    first = make("ExponentialLR", {"gamma": 0.5})
    first.step()
    assert run(lr_scheduler.LambdaLR(first.optimizer, inverse), 2) == [6, 3]


COMBINED = [
    ("LambdaLR", {"lr_lambda": lambda t: 1 / (2 + t)}),
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("MultiStepLR", {"milestones": [0, 2, 2, 7], "gamma": 0.7}),
    ("LinearLR", {"start_factor": 0.1, "total_iters": 6}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 3}),
    ("CosineAnnealingLR", {"T_max": 9, "eta_min": 0.05}),
]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_every_pair_of_schedules_combines_as_in_pytorch():
    import torch

    for pair in itertools.product(COMBINED, repeat=2):
        opt = optim.SGD([tg.Parameter(0.0)], lr=2)
        twin = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2)
        schedules = [
            getattr(library, name)(owner, **options)
            for library, owner in [(lr_scheduler, opt), (torch.optim.lr_scheduler, twin)]
            for name, options in pair
        ]
        for t in range(10):
            assert opt.lr == pytest.approx(twin.param_groups[0]["lr"]), (pair, t)
            if t == 4:
                opt.lr = twin.param_groups[0]["lr"] = 0.7
            step_all(schedules)
