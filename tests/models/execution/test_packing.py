import numpy as np
import pytest
import torch

from fusevqa.models.execution.packing import pack


def scatter_sequences(packed, sequences):
    token_ids = torch.tensor([token for sequence in sequences for token in sequence])
    return packed.scatter_to_rows(token_ids, packed.slots).flatten()


@pytest.mark.parametrize("seed", range(20))
def test_packed_sequences_round_trip_and_attend_only_to_themselves(seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, generator.choice([4, 20, 90]), generator.integers(1, 60))
    sequences = [generator.integers(1, 999, length).tolist() for length in lengths]
    packed = pack(lengths)
    width = packed.positions.shape[1]
    for causal in (False, True):
        mask = packed.build_attention_mask(causal=causal).flatten(0, 2)
        assert mask.any(dim=1).all()
        for sequence, offset in zip(sequences, packed.offsets.tolist(), strict=True):
            slots = packed.slots[offset : offset + len(sequence)]
            assert scatter_sequences(packed, sequences)[slots].tolist() == sequence
            assert packed.positions.flatten()[slots].tolist() == list(range(len(sequence)))
            for position, slot in enumerate(slots.tolist()):
                attended_slots = mask[slot].nonzero().flatten() + slot // width * width
                assert attended_slots.tolist() == slots[: position + 1 if causal else None].tolist()


def test_typical_question_lengths_leave_little_padding():
    lengths = 6 + np.random.default_rng(0).poisson(3.5, 128)
    packed = pack(lengths)
    assert lengths.sum() / packed.positions.numel() > 0.93


@pytest.mark.parametrize("seed", range(20))
def test_sequence_attends_only_to_its_prefix_and_itself(seed):
    generator = np.random.default_rng(seed)
    prefix_count, prefix_length = generator.integers(1, 9), generator.integers(1, 20)
    prefix_indices = generator.permutation(
        [*range(prefix_count), *generator.integers(prefix_count, size=seed)]
    )
    sequences = [
        generator.integers(1, 999, generator.integers(1, 15)).tolist() for _ in prefix_indices
    ]
    packed = pack(np.array(list(map(len, sequences))), prefix_indices.tolist(), prefix_length)
    width = packed.positions.shape[1]
    mask = packed.build_attention_mask(causal=True).flatten(0, 2)
    assert mask.any(dim=1).all()
    for index, (sequence, offset) in enumerate(zip(sequences, packed.offsets, strict=True)):
        sequence_slots = packed.slots[offset : offset + len(sequence)].tolist()
        slots = (
            packed.shared_slots.view(prefix_count, -1)[prefix_indices[index]].tolist()
            + sequence_slots
        )
        assert scatter_sequences(packed, sequences)[sequence_slots].tolist() == sequence
        assert packed.last_slots[index] == sequence_slots[-1]
        assert packed.positions.flatten()[slots].tolist() == list(range(len(slots)))
        for position, slot in enumerate(slots):
            attended_slots = mask[slot].nonzero().flatten() + slot // width * width
            assert attended_slots.tolist() == slots[: position + 1]
