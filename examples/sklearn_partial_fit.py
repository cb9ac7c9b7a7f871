"""A plain loop around scikit-learn's partial_fit. The Monitor keeps a copy of the whole estimator."""

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from stopwatch_es import Monitor

x, y = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(x / 16, y, train_size=200, random_state=0)

model = MLPClassifier(learning_rate_init=0.02, random_state=0)
monitor = Monitor(patience=5)
for _ in range(500):
    model.partial_fit(x_train, y_train, classes=range(10))
    if monitor.should_stop(log_loss(y_val, model.predict_proba(x_val)), model):
        break
model = monitor.load()

print(monitor)
print(f"restored model {log_loss(y_val, model.predict_proba(x_val)):.6g}")
