"""Train TD-Gammon, play against it, or ask it why it prefers a move.

python -m examples.gammon train --minutes 10 [--pubeval WEIGHTS.json]
python -m examples.gammon play
python -m examples.gammon explain 3 1
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import tinygrad_rl as tg
from examples.gammon import learning, opponents, rules, terminal


def train(options: argparse.Namespace) -> None:
    if Path(options.weights).exists():
        raise FileExistsError(f"{options.weights} exists. Delete it, or give other --weights.")
    if min(options.minutes) < 0 or min(options.games) < 1:
        raise SystemExit("--minutes must be 0 or more, and --games 1 or more.")
    rng = np.random.default_rng(options.seed)
    yardsticks = {"a random player": opponents.at_random(np.random.default_rng(0))}
    if options.pubeval:
        yardsticks["pubeval"] = opponents.pubeval(options.pubeval)
    net, stops = learning.new_network(rng), sorted(options.minutes)
    for minutes, played in zip(stops, learning.train(net, rng, stops), strict=True):
        print(f"After {minutes:g} min, {played:,} games:")
        tg.save(net, options.weights)
        for (name, opponent), games in itertools.product(yardsticks.items(), options.games):
            dice = np.random.default_rng([options.seed, round(60 * minutes), games])
            share = rules.share_won(learning.greedy(net), opponent, games, dice)
            print(f"  it wins {share:.1%} of {games:,} against {name}", flush=True)


def trained(options: argparse.Namespace) -> tg.nn.MLP:
    net = learning.new_network()
    tg.load(options.weights, into=net)
    return net


def play(options: argparse.Namespace) -> None:
    terminal.play(trained(options), np.random.default_rng(options.seed))


def explain(options: argparse.Namespace) -> None:
    print(terminal.explanation(trained(options), rules.START, np.array(options.dice)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {command: commands.add_parser(command.__name__) for command in (train, play, explain)}
    for command, one in parsers.items():
        one.add_argument("--weights", default="td_gammon.safetensors", help="the network's file")
        one.set_defaults(command=command)
    parsers[train].add_argument(
        "--minutes", type=float, nargs="+", default=[1.0], help="when to save and score"
    )
    parsers[train].add_argument(
        "--games", type=int, nargs="+", default=[2000], help="the lengths of the scoring matches"
    )
    parsers[train].add_argument("--pubeval", help="a JSON file with Tesauro's weights")
    parsers[train].add_argument("--seed", type=int, default=0)
    parsers[play].add_argument("--seed", type=int)
    parsers[explain].add_argument(
        "dice", type=int, nargs=2, choices=range(1, 7), help="an opening roll"
    )
    options = parser.parse_args(arguments)
    try:
        options.command(options)
    except (OSError, tg.TinygradError) as error:
        parser.exit(1, f"{error}\n")
    except (KeyboardInterrupt, EOFError):
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
