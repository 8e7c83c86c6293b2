import pytest
import torch
from torch.utils.data import DataLoader

import barstore
from barstore import Augment, BarstoreError
from markets import assert_is_from, contents

EVERYTHING = {"jitter": 0.1, "scale": 0.1, "time_mask": 0.5, "feature_mask": 0.2, "mixup": 0.4}


@pytest.fixture
def ones(device):
    return torch.ones(2000, 40, 5, device=device), torch.zeros(2000, device=device)


@pytest.mark.parametrize(("epoch", "strength"), [(0, 0.25), (1, 0.5), (3, 1), (9, 1)])
def test_each_change_grows_to_its_amount(ones, epoch, strength):
    def changed(**amount):
        x, y = Augment(ramp=4, **amount)(ones, epoch, 0)
        assert x.device == ones[0].device
        assert not y.any()
        return x

    assert changed(jitter=0.2).std().item() == pytest.approx(0.2 * strength, rel=0.02)
    scaled = changed(scale=0.2)
    assert scaled.log().std().item() == pytest.approx(0.2 * strength, rel=0.03)
    assert (scaled == scaled[:, :1]).all()
    masked = changed(feature_mask=0.4)
    assert 1 - masked.mean().item() == pytest.approx(0.4 * strength, rel=0.1)
    assert (masked == masked[:, :1]).all()
    masked = changed(time_mask=0.5)
    assert (masked == masked[..., :1]).all()
    assert (masked[..., 0].diff().abs().sum(1) <= 2).all()
    assert (masked[..., 0] == 0).sum(1).max() == 20 * strength
    assert (masked == 0).any(0).all()
    assert (ones[0] == 1).all()


def test_mixup_blends_windows_and_labels_by_the_same_weight(device):
    x, labels = torch.eye(200, device=device)[..., None], torch.randn(200, device=device)
    mixed, mixed_labels = Augment(mixup=1, ramp=1)((x, labels), 0, 0)
    weights = mixed[..., 0]
    torch.testing.assert_close((weights * labels).sum(1), mixed_labels)
    assert (weights.diagonal() >= 0.5).all()
    assert weights.diagonal().mean().item() == pytest.approx(0.75, abs=0.04)
    weak, _ = Augment(mixup=1, ramp=10)((x, labels), 0, 0)
    assert weak[..., 0].diagonal().mean() > 0.88


def test_mixup_does_not_spread_a_missing_label(ones):
    ones[1][::2] = torch.nan
    assert torch.equal(Augment(mixup=1)(ones, 0, 0)[1].isnan(), ones[1].isnan())


def test_padding_stays_zero_and_masked(ones):
    mask = (torch.arange(40) >= torch.arange(2000)[:, None] % 40).to(ones[0].device)
    x, _, mixed = Augment(jitter=1, mixup=1)((ones[0] * mask[..., None], ones[1], mask), 9, 0)
    assert (mixed <= mask).all()
    assert mixed[:, -1].all()
    assert torch.equal(x.abs().sum(2) != 0, mixed)


def test_it_is_a_function_of_seed_epoch_step_and_rank(ones):
    def changed(seed, *counters):
        return Augment(seed=seed, ramp=1, jitter=1)(ones, *counters)[0]

    assert torch.equal(changed(0, 0, 0, 0), changed(0, 0, 0, 0))
    for other in torch.eye(4, dtype=torch.int64).tolist():
        assert not torch.equal(changed(0, 0, 0, 0), changed(*other))


def test_a_loader_augments_with_its_samplers_rank(dataset):
    augment, sampler = Augment(jitter=1), barstore.OrderedSampler(dataset, 2, rank=1, world_size=2)
    batch = next(iter(barstore.loader(dataset, sampler=sampler, augment=augment, device="cpu")))
    assert torch.equal(batch["x"], augment(dataset[[1, 3]], 0, 0, rank=1)["x"])


def test_persistent_workers_a_resumed_loader_and_a_whole_one_agree(dataset):
    augment, before = Augment(**EVERYTHING), contents(dataset.store)
    sampler = barstore.ShuffledSampler(dataset, 64)
    stock = DataLoader(dataset, batch_sampler=sampler, num_workers=2, persistent_workers=True)
    straight, resumed = (
        barstore.loader(dataset, 64, shuffle=True, augment=augment, device="cpu", cache="ram")
        for _ in range(2)
    )
    for epoch in range(3):
        expected = [augment(batch, epoch, step) for step, batch in enumerate(stock)]
        torch.testing.assert_close(list(straight), expected, rtol=0, atol=0)
        resumed.set_epoch(epoch, 3)
        torch.testing.assert_close(list(resumed), expected[3:], rtol=0, atol=0)
    assert not torch.equal(
        expected[0]["x"], torch.tensor(dataset.store.windows(expected[0]["index"]))
    )
    assert contents(dataset.store) == before
    assert_is_from(dataset.store, next(iter(barstore.loader(dataset, cache="ram"))))


def test_a_custom_change_gets_the_batch_its_strength_and_a_seeded_generator(keyed_store, device):
    def custom(batch, strength, generator):
        x, y = batch
        return x.fill_(strength), torch.rand(y.shape, generator=generator, device=y.device)

    dataset, augment = barstore.WindowDataset(keyed_store), Augment(custom=custom, ramp=2)
    one, same = (barstore.loader(dataset, augment=augment, device=device) for _ in range(2))
    [(x, y)], [(later_x, later_y)], [(_, same_y)] = one, one, same
    assert (x.unique().item(), later_x.unique().item()) == (0.5, 1)
    assert torch.equal(y, same_y)
    assert not torch.equal(y, later_y)


@pytest.mark.parametrize("split", ["valid"])
def test_validation_is_never_augmented(keyed_store, split):
    with pytest.raises(BarstoreError, match="only the train split is augmented"):
        barstore.loader(barstore.WindowDataset(keyed_store, split), augment=Augment(jitter=1))


def test_a_dict_keeps_its_other_keys_and_their_order(ones):
    changed = Augment(jitter=1)({"name": "A", "labels": ones[1], "x": ones[0]}, 0, 0)
    assert (list(changed), changed["name"]) == (["name", "labels", "x"], "A")
    assert not torch.equal(changed["x"], ones[0])


def test_mistakes_are_explained(dataset):
    with pytest.raises(BarstoreError, match="time_mask must be a number from 0 to 1"):
        Augment(time_mask=2)
    x = dataset[:2]["x"]
    for not_a_batch in (dataset[0], x, (x,), (x,) * 4, {"x": x}):
        with pytest.raises(BarstoreError, match="takes a whole batch"):
            Augment()(not_a_batch, 0, 0)
    with pytest.raises(BarstoreError, match="returned None"):
        Augment(custom=lambda *_: None)(dataset[:2], 0, 0)
