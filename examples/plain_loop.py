"""Train with your own PyTorch loop, and use barstore to load the batches and to evaluate.

python plain_loop.py STORE
"""

import sys

import torch

import barstore

store = barstore.open(sys.argv[1])
train, valid = (barstore.WindowDataset(store, split) for split in ("train", "valid"))
batches = barstore.loader(train, batch_size=128, shuffle=True, seed=0)

torch.manual_seed(0)
model = torch.nn.Linear(len(store.features), 1).to(batches.device)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)

for _ in range(5):
    for x, y in barstore.watch(batches):
        loss = torch.nn.functional.mse_loss(model(x.mean(1))[:, 0], 100 * y)  # returns in percent
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

with torch.inference_mode():
    scores = torch.cat([model(x.mean(1))[:, 0] for x, _ in barstore.loader(valid)])

# If the store has several decisions a day, use the index's `time` column as the date.
table = store.index.loc[valid.indices, ["date", "instrument"]].assign(score=scores.cpu().numpy())
print("validation rank IC", barstore.evaluate(table, store)["rank_ic"])
