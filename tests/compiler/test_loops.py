"""A compiled tg.scan stays a loop, and equals the same steps written out."""

import re
import signal

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal, sampled, state_of, with_gradients
from tests.primitive_cases import CASES
from tinygrad_rl import nn, optim
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.compiler.runtime import variant
from tinygrad_rl.compiler.tracing.trace import trace
from tinygrad_rl.operation import PRIMITIVES


def unrolled(f, carry, xs, reverse=False):
    """A scan over a tuple of arrays, with nothing of tg.scan's."""
    ys = {}
    for t in range(len(xs[0]))[:: -1 if reverse else 1]:
        carry, ys[t] = f(carry, tuple([x[t] for x in xs]))
    return carry, np.stack([ys[t] for t in sorted(ys)])


def loops_in(step):
    return step.source.count("if interrupted()")


def two_orders(loss):
    """Return the function that gives a loss, its gradients, and the gradients of a sum of those."""

    def both(*arrays):
        by_all = tuple(range(len(arrays)))

        def slope(*xs):
            return sum(np.sum(np.sin(g)) for g in tg.grad(loss, by_all)(*xs))

        return tg.value_and_grad(loss, by_all)(*arrays), tg.grad(slope, by_all)(*arrays)

    return both


REPEATABLE = [name for name, op in PRIMITIVES.items() if op.kind != "random"]


@sampled(2, 25)
@pytest.mark.parametrize("name", REPEATABLE)
def test_every_primitive_in_a_scan_at_both_orders(name, examples, monkeypatch):
    if examples == 2 and REPEATABLE.index(name) % 10:  # the guards and LLVM take most of the time
        monkeypatch.setattr(
            variant, "guarded_trace", lambda f, call, own_only: (trace(f, call), [])
        )
        monkeypatch.setattr(variant, "_can_be_native", lambda program: False)

    @settings(max_examples=examples)
    @given(CASES[name], st.booleans(), st.sampled_from(["carry", "x", "closure"]))
    def compare(call, reverse, source):
        def loss_by(scan):
            def loss(*arrays):
                def step(carry, rows):
                    total, kept = carry
                    y = call(*{"carry": kept, "x": rows, "closure": arrays}[source]) * 1.0
                    kept = tuple([(a + b) / 2 for a, b in zip(kept, rows, strict=True)])
                    return (np.cos(total) + np.sum(np.sin(y)), kept), y * total

                xs = tuple([np.stack([x, x, x]) for x in arrays])
                (total, _), ys = scan(step, (np.float64(0.5), arrays), xs, reverse=reverse)
                return total + np.sum(np.sin(ys))

            return two_orders(loss)

        with np.errstate(all="ignore"):
            expected = loss_by(unrolled)(*call.arrays)
            assert_same(loss_by(tg.scan)(*call.arrays), expected, 1e-9)
            assert_same(tg.jit(loss_by(tg.scan))(*call.arrays), expected, 1e-7)

    compare()


def recurrent(w, h, xs, reverse=False):
    def step(h, x):
        h = np.tanh(h @ w + x)
        return h, h * x

    h, ys = tg.scan(step, h, xs, reverse=reverse)
    return (h**2).sum() + np.sin(ys).sum()


def nested(w, h, xs):
    def row(h, x):
        h, ys = tg.scan(lambda h, v: (np.tanh(h @ w * v + x), h.sum()), h, x[0], reverse=True)
        return h, ys @ x[1]

    h, ys = tg.scan(row, h, xs)
    return (h**2).sum() + np.sin(ys).sum()


ARRAYS = normal(3, 3) / 2, normal(2, 3), normal(5, 2, 3)


@pytest.mark.parametrize("loss", [recurrent, nested, lambda *x: recurrent(*x, reverse=True)])
def test_recurrences_and_nested_scans_at_both_orders(each_runner, loss):
    check(with_gradients(loss), *ARRAYS)
    check(two_orders(loss), *ARRAYS, tolerance=1e-10)


def test_the_third_derivative_of_a_power():
    def power(w):
        return tg.scan(lambda product, _: (product * w, None), w, length=5)[0]

    assert tg.jit(tg.grad(tg.grad(tg.grad(power))))(np.float64(2)) == 6 * 5 * 4 * 2**3


def test_the_code_is_as_long_for_any_number_of_steps():
    short, long = (check(with_gradients(recurrent), *ARRAYS[:2], normal(n, 2, 3)) for n in (9, 500))
    assert loops_in(short) == loops_in(long) == 2
    assert abs(short.source.count("\n") - long.source.count("\n")) < 20


def test_a_long_scan_is_compiled_at_once_for_each_new_shape():
    step = tg.jit(lambda xs: tg.scan(lambda c, x: (c + x, None), xs[0], xs)[0])
    assert [step(np.ones(n)) for n in (10**5, 10**5 + 1)] == [10**5 + 1, 10**5 + 2]
    assert step.traces == 2


def test_the_policy_knows_that_a_loop_is_cheap_to_compile():
    step = auto_jit(nn.GRU(2, 3, rng=0), None)
    for _ in range(60):  # unrolled, it would take some hundreds of calls to repay
        step(normal(60, 2))
    assert step.traces == 1


def test_what_is_the_same_at_every_step_is_computed_before_the_loop():
    step = check(lambda w, xs: tg.scan(lambda c, x: (c, np.sort(w) * x), None, xs), *ARRAYS[1:])
    assert step.source.index("'sort'") < step.source.index("interrupted")


CARRIES = [
    lambda a, b, x: (b, a),
    lambda a, b, x: (a.T, a + b),
    lambda a, b, x: (x, a),
    lambda a, b, x: (a @ b / 3, a),
    lambda a, b, x: (a + x, a + x),
    lambda a, b, x: (np.sort(a + x), np.cumsum(x, 0) - b),
    lambda a, b, x: (a[::-1] * x, np.broadcast_to(b[0, 1], b.shape)),
    lambda a, b, x: (np.ones(a.shape), a * b),
    lambda a, b, x: (a, b - a.mean(0)),
]
ROWS = [lambda x: x, lambda x: x[::-1, ::-1], lambda x: x.T, lambda x: x.transpose(1, 0, 2)]


@sampled(25, 600)
def test_carries_that_are_updated_from_each_other_over_rows_in_any_layout(examples):
    @settings(max_examples=examples)
    @given(st.lists(st.sampled_from(CARRIES), min_size=1, max_size=3), st.sampled_from(ROWS))
    def compare(updates, layout):
        def run(a, b, xs):
            def step(carry, x):
                before = carry
                for update in updates:
                    carry = update(*carry, x)
                return carry, (before[0], carry[1].T, carry[0][1], x)

            carry, ys = tg.scan(step, (a, b), layout(xs))
            return np.concatenate([x.ravel() for x in (*carry, *ys)])

        check(with_gradients(run), normal(4, 4), normal(4, 4, seed=1), normal(4, 4, 4))

    compare()


def trainer(make_optimizer):
    rng = np.random.default_rng(0)
    net = nn.Sequential(
        nn.Linear(3, 8, rng=0), nn.ReLU(), nn.Dropout(0.2, rng=rng), nn.Linear(8, 1, rng=1)
    )
    opt = make_optimizer(net.parameters())

    def train(x, y):
        def update(count, batch):
            loss = nn.mse_loss(net(x[batch]), y[batch])
            opt.minimize(loss, max_norm=1.0)
            return count + 1, loss

        def epoch(count, lr):
            opt.lr = lr
            return tg.scan(update, count, rng.permutation(12).reshape(3, 4))

        return tg.scan(epoch, 0, np.array([0.1, 0.05, 0.01]))

    return train, opt, rng


@pytest.mark.parametrize(
    "make", [lambda p: optim.Adam(p), lambda p: optim.SGD(p, 0.1, momentum=0.9)]
)
def test_a_whole_training_loop(each_runner, make):
    (train, opt, rng), (eager, eager_opt, eager_rng) = trainer(make), trainer(make)
    step, data = tg.jit(train), (normal(12, 3, dtype=np.float32), normal(12, 1, dtype=np.float32))
    for _ in range(2):
        assert_same(step(*data), eager(*data), 1e-4)
    assert_same(state_of(opt), state_of(eager_opt), 1e-4)
    assert (rng.random(), step.traces) == (eager_rng.random(), 1)


def test_a_network_that_the_step_itself_makes_is_trained_in_the_loop():
    def fit(x):
        w = tg.Parameter(np.zeros(3))
        opt = optim.Adam([w], lr=0.1)
        tg.scan(lambda _, row: (opt.minimize(((w - row) ** 2).sum()), None), None, x)
        return w.data

    assert loops_in(check(fit, normal(6, 3))) == 1


def test_gradients_add_up_over_the_steps():
    w = tg.Parameter(2.0)
    step = tg.jit(lambda xs: tg.scan(lambda _, x: ((w * w * x).backward(), None), None, xs))
    step(np.arange(5.0))
    assert (w.grad, loops_in(step)) == (40, 1)


def test_a_gradient_through_steps_of_gradient_descent():
    def after(start, rate):
        def descend(w, _):
            return w - rate * tg.grad(lambda w: w**2)(w), None

        return tg.scan(descend, start, length=4)[0]

    by_start, by_rate = tg.jit(tg.grad(after, (0, 1)))(3.0, 0.25)
    assert (by_start, by_rate) == (0.5**4, 3 * 4 * 0.5**3 * -2)


def test_a_parameter_that_only_an_unused_result_needs_gets_no_gradient():
    used, unused = tg.Parameter(2.0), tg.Parameter(3.0)

    def step(xs):
        total, _ = tg.scan(lambda c, x: (c + used * x, unused * x), np.float64(0), xs)
        total.backward()

    tg.jit(step)(np.ones(4))
    assert (used.grad, unused.grad) == (4, None)


LEFT_OUT = {
    "where": lambda x: tg.scan(lambda c, v: (c + np.where(v > 0, np.sqrt(v), 0), c), x[0], x)[0],
    "the last carry": lambda x: tg.scan(lambda c, v: (np.sqrt(v), c), x[0], x[:3])[1].sum(),
    "a y": lambda x: tg.scan(lambda c, v: (c * v, np.log(v) + c), x[0], x)[1][:2].sum(),
    "before the scan": lambda x: tg.scan(lambda c, v: (np.fmax(c, v), c), x[0], np.sqrt(x))[0],
    "a carry that is reset": lambda x: tg.scan(
        lambda c, v: (np.where(v < 0, v, np.sqrt(c * v)), c), x[0], x
    )[0],
    "closed over": lambda x: (lambda r: tg.scan(lambda c, _: (c * r[1], c), x[0], x)[0])(x**0.5),
}


@pytest.mark.parametrize("loss", LEFT_OUT.values(), ids=LEFT_OUT)
def test_what_does_not_reach_the_result_gives_exactly_0(loss):
    x = np.array([4.0, 1.0, 0.0, -1.0])
    for function in (tg.grad(loss), two_orders(loss)):
        step = check(function, abs(x) + 1)
        with np.errstate(all="ignore"):
            assert_same(step(x), function(x))
    assert np.isfinite(tg.jit(tg.grad(loss))(x)).all()


def test_a_product_with_0_is_still_nan():
    step = tg.jit(tg.grad(lambda x: tg.scan(lambda c, v: (c + np.sqrt(v) ** 2, c), x[0], x)[0]))
    assert np.array_equal(step(np.array([1.0, 0.0, 4.0])), [2, np.nan, 1], equal_nan=True)


def test_a_first_step_that_is_unlike_the_rest_stands_before_the_loop(each_runner):
    for reverse in (False, True):
        x = normal(6, dtype=np.float32)
        check(lambda x, r=reverse: tg.scan(lambda c, v: (c + v, c), 0.0, x, reverse=r), x)


def counting(xs):
    count = 0

    def step(total, x):
        nonlocal count
        count += 1
        return total + count * x, None

    return tg.scan(step, xs[0], xs)[0], count


def appending(xs):
    seen = []
    tg.scan(lambda c, x: (c, seen.append(x)), None, xs)
    return seen


def iterating(xs):
    numbers = iter(range(10))
    return tg.scan(lambda c, x: (c, x * next(numbers)), None, xs)


def editing(xs):
    total = np.zeros_like(xs)

    def step(carry, x):
        total[0] += x
        return carry, None

    tg.scan(step, None, xs)
    return total


def back_through_the_carry(xs):
    w = tg.Parameter(0.5)

    def step(h, x):
        h = h * w + x
        h.backward()
        return h, None

    tg.scan(step, w * 1, xs)
    return w.grad


@pytest.mark.parametrize("run", [counting, appending, iterating, editing, back_through_the_carry])
def test_steps_that_differ_in_python_are_unrolled_with_a_warning(run):
    with pytest.warns(UserWarning, match="unrolled a scan.*test_loops.py"):
        check(run, normal(6))


def test_python_state_outside_the_step_is_refused():
    log = []
    with pytest.raises(tg.TraceError, match="it edits log"):
        tg.jit(lambda xs: tg.scan(lambda c, x: (c, log.append(1)), None, xs))(normal(5))
    assert log == []


@pytest.mark.parametrize("place", range(4))
def test_a_tracked_tensor_from_outside_the_step_is_refused(place):
    start, xs, following, y = (tg.Tensor(np.ones(3), k == place) for k in range(4))
    with pytest.raises(tg.TraceError, match="made outside it"):
        tg.jit(lambda: tg.scan(lambda c, x: (following, y), start, xs))()


def test_buffers_dropout_and_weights_that_change_between_the_steps_of_a_gradient():
    def make():
        net = nn.Sequential(nn.Linear(3, 3, rng=0), nn.BatchNorm1d(3), nn.Dropout(0.3, rng=1))
        gain = tg.Parameter(np.float32(1))

        def cell(h, x):
            gain.assign(gain.data * 0.9)
            return np.tanh(gain * net(h + x)), h

        def step(x):
            (tg.scan(cell, x, x)[1] ** 2).sum().backward()
            return gain.grad, [p.grad for p in net.parameters()], net.state_dict()

        return step

    x = normal(5, 3, dtype=np.float32)
    assert_same(tg.jit(make())(x), make()(x), 1e-4)


def test_a_carry_may_be_edited_in_place(each_runner):
    def fill(xs):
        def step(carry, x):
            table, k = carry
            table[k] = x
            return (table, k + 1), table

        return tg.scan(step, (np.zeros((4, 2)), 0), xs)

    check(fill, normal(4, 2))


EDITS = [
    "a[k] = x",
    "a[k, 0] = 7",
    "a[:, k] = a[k]",
    "a[k] = a[k - 1] + x",
    "a[k] += 1",
    "a[a > 1] = 0",
    "a[x > 0] = k",
    "a[[0, 1]] = x",
    "a[np.stack([k, k]), np.arange(2) * 0] = x[:2]",
    "y = a[k - 1] * 2",
    "y = a.sum(0)",
    "b = a.copy()",
    "a, b = b, a",
]


@sampled(20, 500)
def test_edits_of_a_carry_in_any_order(examples):
    @settings(max_examples=examples)
    @given(st.lists(st.sampled_from(EDITS), min_size=1, max_size=4))
    def compare(edits):
        names = {"np": np}
        lines = ["def step(carry, x):", "a, b, k = carry", "y = x", *edits]
        exec("\n    ".join([*lines, "return (a, b, k + 1), y"]), names)
        step = names["step"]
        try:
            check(lambda a, xs: (tg.scan(step, (a, -a, np.int64(0)), xs), a), *normal(2, 4, 4))
        except tg.TraceError as error:
            assume("edits in place" not in str(error))  # an array that has a view
            raise

    compare()


def test_a_row_is_written_to_a_carry_with_no_copy_of_the_rest():
    def fill(xs):
        def step(carry, x):
            table, k, total = carry
            table[k], table[k + 500] = x, -x
            return (table, k + 1, total + x), None

        return tg.scan(step, (np.zeros(1001), 0, 0.0), xs)

    source = check(fill, normal(9)).source
    kernels = re.findall(r"(assemble_\d+)\(", source[source.index("interrupted") :].split("def")[0])
    assert kernels
    assert all("1001" not in source.split(f"def {name}(")[1].split("def")[0] for name in kernels)


READS = [
    lambda t, i: t[i],
    lambda t, i: t[i[0]] * t[0],
    lambda t, i: t[:, i % 3].T[:, :3],
    lambda t, i: t[i, 1, None] * t[i, i % 3][:, None] + t.mean(0),
    lambda t, i: np.sqrt(t)[1:][i % 2] + t[..., i[1] % 3].sum(),
]


@pytest.mark.parametrize("read", READS)
def test_the_gradient_of_a_table_that_each_step_reads_from(read):
    def loss(table):
        return tg.scan(lambda h, i: (np.tanh(h + read(table, i)), h), table[:2], rows)[0].sum()

    rows, table = np.array([[0, 4], [4, 4], [2, 0]]), abs(normal(5, 3))
    check(tg.grad(loss), table)
    check(two_orders(loss), table, tolerance=1e-10)
    check(tg.vmap(tg.grad(loss)), np.stack([table, table / 2]))


def test_what_follows_a_scan_is_not_judged_by_one_step(each_runner):
    def run(xs):
        count, ys = tg.scan(lambda k, x: (k + 1, x + k), 0, xs)
        return np.linalg.inv(ys), xs[count - 5], 1 / (count - 1)

    check(run, normal(3, 3))


def test_a_carry_that_changes_is_refused_as_it_is_eagerly():
    with pytest.raises(tg.ShapeError, match=r"carry of shape \(\), and got back shape \(2,\)"):
        tg.jit(lambda xs: tg.scan(lambda c, x: (c + x, None), 0.0, xs))(normal(3, 2))


def test_an_error_at_a_late_step_changes_no_weight_and_uses_no_draw(each_runner):
    w, rng = tg.Parameter(np.zeros(3)), np.random.default_rng(0)

    def step(_, i):
        return w.assign(w.data + w.data[i] + rng.random()), None

    with pytest.raises(IndexError):
        tg.jit(lambda rows: tg.scan(step, None, rows))(np.array([0, 1, 7]))
    assert (w.tolist(), rng.random()) == ([0, 0, 0], np.random.default_rng(0).random())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_ctrl_c_ends_a_long_loop_and_changes_nothing():
    w, rng = tg.Parameter(0.0), np.random.default_rng(0)

    forever = tg.jit(
        lambda: tg.scan(lambda c, _: (w.assign(w + rng.random()), c), None, length=10**15)
    )
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            forever()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert (w.item(), rng.random()) == (0, np.random.default_rng(0).random())


def by_example(w, h, xs):
    return tg.vmap(recurrent, (None, None, 1))(w, h[0], xs).sum()


def mapped_inside(w, h, xs):
    cell = tg.vmap(lambda h, x: np.tanh(h @ w + x))
    return np.sin(tg.scan(lambda h, x: (cell(h, x), h), h, xs)[1]).sum()


@pytest.mark.parametrize(
    "function",
    [
        two_orders(by_example),
        two_orders(mapped_inside),
        tg.vmap(tg.grad(recurrent, (0, 1, 2)), (None, 0, 1)),
        tg.grad(lambda *x: np.sin(tg.vmap(tg.grad(recurrent), (None, 0, 1))(*x)).sum(), (0, 1, 2)),
        lambda w, h, xs: tg.vmap(tg.vmap(recurrent, (None, 0, None)), (None, None, 1))(w, h, xs),
        tg.hessian(recurrent),
        tg.jacobian(lambda w, h, xs: tg.scan(lambda h, x: (h @ w * x, h), h, xs)[1]),
    ],
)
def test_vmap_and_scan_nest_in_both_orders(function):
    assert loops_in(check(function, *ARRAYS, tolerance=1e-10))


def test_an_empty_batch_gives_a_shared_weight_a_gradient_of_zero():
    def loss(w, xs):
        return tg.scan(lambda h, x: (np.tanh(h @ w @ w + x),) * 2, xs[0], xs)[1].sum()

    gradient = tg.jit(tg.grad(loss))(np.eye(3), np.ones((4, 8, 0, 3)))
    np.testing.assert_array_equal(gradient, np.zeros((3, 3)))
