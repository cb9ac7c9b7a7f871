"""Logistic regression on scikit-learn's breast-cancer data: why to scale, and when to stop.

The experiment is that of the textbook "Do it! 딥러닝 입문", chapter 5. Saves breast_cancer.png.
"""

from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

from stopwatch_es import Monitor
from stopwatch_es.adapters.single_layer import SingleLayer

cancer = load_breast_cancer()
split = {"test_size": 0.2, "random_state": 42}
x_rest, x_test, y_rest, y_test = train_test_split(cancer.data, cancer.target, stratify=cancer.target, **split)
x_train, x_val, y_train, y_val = train_test_split(x_rest, y_rest, stratify=y_rest, **split)


def standardize(rows, reference=x_train):
    return (rows - reference.mean(axis=0)) / reference.std(axis=0)


train, val, val_own_statistics = standardize(x_train), standardize(x_val), standardize(x_val, reference=x_val)
raw = SingleLayer(history="update").fit(x_train, y_train, epochs=100)
scaled = SingleLayer(history="update").fit(train, y_train, epochs=100, x_val=val, y_val=y_val)

print(f"{len(x_train)} training rows, {len(x_val)} validation rows, 100 epochs\n")
print(f"{'trained on':19}{'validated on':62}accuracy")
for trained_on, validated_on, layer, rows in [
    ("raw rows", "raw rows", raw, x_val),
    ("standardized rows", "raw rows (a mistake)", scaled, x_val),
    (
        "standardized rows",
        "rows standardized by their own statistics (a subtler mistake)",
        scaled,
        val_own_statistics,
    ),
    ("standardized rows", "rows standardized by the training statistics", scaled, val),
]:
    print(f"{trained_on:19}{validated_on:62}{layer.score(rows, y_val):.4f}")

monitor = Monitor(patience=10)
stopped = SingleLayer().fit(train, y_train, epochs=100, x_val=val, y_val=y_val, stopper=monitor)
print(f"\nWith Monitor(patience=10): stops after {len(stopped.losses)} epochs, ", end="")
print(f"keeps epoch {monitor.best_step}, validation accuracy {stopped.score(val, y_val):.4f}")

print("\nBaseline, SGDClassifier (validation accuracy):")
candidates = {"SingleLayer, 100 epochs": scaled, "SingleLayer, stopped early": stopped}
for loss in ("log_loss", "hinge"):
    on_raw = SGDClassifier(loss=loss, random_state=42).fit(x_train, y_train)
    on_scaled = candidates[f"SGDClassifier, {loss}"] = SGDClassifier(loss=loss, random_state=42).fit(
        train, y_train
    )
    raw_score, score = on_raw.score(x_val, y_val), on_scaled.score(val, y_val)
    print(f"  {loss:9} raw rows {raw_score:.4f}, standardized {score:.4f}")

best_name = max(candidates, key=lambda name: candidates[name].score(val, y_val))
test = standardize(x_test)  # the choice is made; only now are the test rows used
print(f"\nChosen on the validation rows: {best_name}")
print(f"Test accuracy {candidates[best_name].score(test, y_test):.4f} ", end="")
print(f"(SingleLayer without stopping: {scaled.score(test, y_test):.4f})")

figure = Figure(figsize=(14, 8), layout="constrained")
(scales, raw_path, scaled_path), (wrong_ax, right_ax, curves) = figure.subplots(2, 3)
names = [f"{index}: {cancer.feature_names[index]}" for index in (2, 3)]
scales.boxplot(x_train[:, 2:4])
scales.set(title="Two features, two scales", xticks=[1, 2], xticklabels=names, ylabel="value")
for ax, layer, title in [(raw_path, raw, "raw"), (scaled_path, scaled, "standardized")]:
    w2, w3 = ([w[index] for w in layer.w_history] for index in (2, 3))
    ax.plot(w2, w3, lw=0.5)
    ax.plot(w2[0], w3[0], "ks", label="start")
    ax.plot(w2[-1], w3[-1], "ro", label="end")
    ax.set(title=f"Path of the weights, {title} rows", xlabel="w[2]", ylabel="w[3]")
    ax.legend()
right_ax.sharex(wrong_ax)
right_ax.sharey(wrong_ax)
for ax, rows, title in [
    (wrong_ax, val_own_statistics, "Wrong: by their own"),
    (right_ax, val, "Right: by the training"),
]:
    ax.scatter(*train[:50, :2].T, label="training (first 50)")
    ax.scatter(*rows[:50, :2].T, label="validation (first 50)")
    ax.set(title=f"{title} statistics", xlabel=cancer.feature_names[0], ylabel=cancer.feature_names[1])
    ax.legend()
shifts = [[val[:50, axis], val_own_statistics[:50, axis]] for axis in (0, 1)]
wrong_ax.plot(*shifts, color="red", lw=1)[0].set_label("shift from the right place")
wrong_ax.legend()
monitor.plot(curves)
curves.lines[0].set_label("validation loss")
curves.plot(stopped.losses, color="gray", label="training loss")
curves.set(title="Early stopping", xlabel="epoch", ylabel="loss", ylim=(0.04, 0.12))
curves.legend()
figure.savefig("breast_cancer.png", dpi=100)
print("\nSaved breast_cancer.png")
