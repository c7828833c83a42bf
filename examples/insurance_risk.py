"""Kraus et al.'s table 6: which motor policies will have a claim?

    python examples/insurance_risk.py --data DIR [--quick]

DIR contains fremtpl2.csv, which is about as large as the paper's Porto Seguro data, and
porto_sample.csv, a small sample of those. --quick takes at most 10,000 policies of each.
"""

import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # for examples.support

from examples.support import data
from examples.support.arguments import parse_args
from examples.support.kraus.model_comparison import PROPOSED, RiskComparison
from examples.support.kraus.scoring import print_scores

FALSE_POSITIVE_COST, FALSE_NEGATIVE_COST = 0.1, 10.0
PUBLISHED_MAJORITY_COST, PUBLISHED_CLAIM_RATE = 21_830, 0.036


def infer_flag_all_cost(flag_none_cost: float, claim_rate: float) -> float:
    """Returns the cost of flagging every policy, given that of flagging none.

    Flagging none misses every claim, so `flag_none_cost` gives the claim count, and `claim_rate`
    then gives the policy count.
    """
    claim_count = flag_none_cost / FALSE_NEGATIVE_COST
    return FALSE_POSITIVE_COST * (claim_count / claim_rate - claim_count)


def main() -> None:
    args = parse_args(__doc__)
    tasks = {
        "freMTPL2": data.load_claims(args.data),
        "Porto Seguro": data.load_porto(args.data),
    }
    for name, task in tasks.items():
        if args.quick:
            task = task.take(np.random.default_rng(0).permutation(len(task.target))[:10_000])
        comparison = RiskComparison(task, args.quick)
        comparison.run()
        actual = comparison.test.target
        title = f"{name}: {len(actual):,} test policies, {actual.sum():,} with a claim."
        print_scores(
            f"{title} p is against '{PROPOSED}'.",
            comparison.compute_scores(FALSE_POSITIVE_COST, FALSE_NEGATIVE_COST),
        )
    flag_all_cost = infer_flag_all_cost(PUBLISHED_MAJORITY_COST, PUBLISHED_CLAIM_RATE)
    print(
        "\nPublished AUC: ridge 0.630, deep-embedded 0.640. The lowest published cost is 19,112, "
        f"where flagging everyone would cost about {flag_all_cost:,.0f}."
    )


if __name__ == "__main__":
    main()
