"""Compare one-versus-one label ranking with multinomial logistic regression, by top-k accuracy."""

import argparse
import json
import sys
from pathlib import Path

from scipy.stats import rankdata
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

from hf_cbamr.artifacts.writing import staged_files
from hf_cbamr.cli.main import run
from hf_cbamr.label_ranking import OneVsOneRanker, top_k_risk

DATASETS = {"digits": datasets.load_digits, "wine": datasets.load_wine}
MAX_COMPONENTS = 200


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=DATASETS, default="digits", help="a data set bundled with scikit-learn")
    parser.add_argument("--output_dir", type=Path, required=True, help="where results.json goes")
    parser.add_argument("--seed", type=int, default=42, help="seed of the 70/30 split")
    args = parser.parse_args(argv)
    earlier = args.output_dir / "results.json"
    if earlier.exists() and b"test_cycle_rate" not in earlier.read_bytes():
        raise FileExistsError(f"{earlier} is not this recipe's. Move it, or choose another --output_dir.")

    X, y = DATASETS[args.dataset](return_X_y=True)
    train, test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=args.seed)
    scaler = MinMaxScaler().fit(train)
    pca = PCA(0.95).fit(scaler.transform(train))
    train, test = (pca.transform(scaler.transform(rows))[:, :MAX_COMPONENTS] for rows in (train, test))

    logistic = LogisticRegressionCV(
        cv=5, l1_ratios=(0,), scoring="neg_log_loss", max_iter=2000, use_legacy_attributes=False
    )
    ranker = OneVsOneRanker(logistic).fit(train, y_train)
    multinomial_scores = logistic.fit(train, y_train).decision_function(test)
    ranks = {"test": ranker.rank(test), "multinomial": rankdata(-multinomial_scores, method="ordinal", axis=1)}

    results = {"format_version": 1, "dataset": args.dataset, "seed": args.seed, "test_rows": len(y_test)}
    results["test_cycle_rate"] = ranker.cycle_rate(test)
    print("| k | One-versus-one | Multinomial |\n|---|---|---|")
    for k in range(1, 6):
        row = {f"{name}_top_{k}": 1 - top_k_risk(y_test, ranks[name], k) for name in ranks}
        print(f"| {k} | " + " | ".join(f"{accuracy:.4f}" for accuracy in row.values()) + " |")
        results |= row
    print(f"Duels form a cycle on {results['test_cycle_rate']:.1%} of {len(y_test)} test rows.")
    with staged_files(args.output_dir, earlier.name, overwrite=True) as staging:
        (staging / earlier.name).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    run(main, sys.argv[1:])
