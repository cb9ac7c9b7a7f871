"""The transformers Trainer, with a tiny BERT on noisy synthetic sentences. Downloads nothing."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from stopwatch_es.adapters.transformers import EarlyStopping

torch.manual_seed(0)
tokens = torch.randint(50, (300, 8))
labels = (tokens[:, 0] < 25) ^ (torch.rand(300) < 0.2)
data = [{"input_ids": row, "labels": int(label)} for row, label in zip(tokens, labels, strict=True)]

config = BertConfig(
    vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
args = TrainingArguments(
    "output", eval_strategy="epoch", num_train_epochs=50, learning_rate=3e-3, disable_tqdm=True, report_to=[]
)
callback = EarlyStopping("eval_loss", patience=3, verbose=1)
model = BertForSequenceClassification(config)
trainer = Trainer(model, args, train_dataset=data[:200], eval_dataset=data[200:], callbacks=[callback])
trainer.train()
print(callback.stopper)
print(f"restored model {trainer.evaluate()['eval_loss']:.6g}")
