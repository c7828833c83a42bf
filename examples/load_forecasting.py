"""Kraus et al.'s table 4: at each midnight, forecast the next day's hourly load.

    python examples/load_forecasting.py --data DIR [--quick]

The paper's helpdesk data are private. DIR contains two substitutes: bike_hourly.csv and
tickets_hourly.csv. --quick trains on the last eight weeks only.
"""

import sys
from pathlib import Path

import pandas as pd

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

from examples.support import data
from examples.support.arguments import parse_args
from examples.support.kraus.model_comparison import PROPOSED, ForecastComparison
from examples.support.kraus.scoring import print_scores

HOURS_PER_WEEK = 168
IDLE_COST = WAITING_COST = 1.0


def main() -> None:
    args = parse_args(__doc__)
    tasks = {
        "Bike rentals": data.load_bike_rentals(args.data),
        "Tickets": data.load_tickets(args.data),
    }
    for name, task in tasks.items():
        if args.quick:
            task.table = task.table[task.table[task.time] >= task.start - pd.Timedelta(weeks=8)]
        comparison = ForecastComparison(task, args.quick)
        comparison.run(arma_order=HOURS_PER_WEEK)
        title = f"{name}: {len(comparison.test):,} test hours. p is against '{PROPOSED}'."
        print_scores(title, comparison.compute_scores(over=IDLE_COST, under=WAITING_COST))
    print("\nPublished MSE, on other data: mean 191.2, default DNN 109.0, deep-embedded 105.0.")


if __name__ == "__main__":
    main()
