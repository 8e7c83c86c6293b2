"""Your own PyTorch loop, fed by barstore: python plain_loop.py STORE"""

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
        loss = torch.nn.functional.mse_loss(model(x.mean(1))[:, 0], 100 * y)  # in percent
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

with torch.inference_mode():
    scores = torch.cat([model(x.mean(1))[:, 0] for x, _ in barstore.loader(valid)])

# With several decisions a day, a score's date is the index's `time`.
table = store.index.loc[valid.indices, ["date", "instrument"]].assign(score=scores.cpu().numpy())
print("validation rank IC", barstore.evaluate(table, store)["rank_ic"])
