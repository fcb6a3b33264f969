"""Unsigned 4-bit codes, eight to an int32. A weight is (code - zero) * scale, with those two for each group of a row.

A part has its tensors as compressed-tensors lays them out. GPTQ's and AWQ's are views that are transposed to match, so
a rank reads only its own share, and codes are rearranged on their device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from wootz._tensors import expect_shape, is_readable
from wootz.formats.format import FLOATS, Part, Private, Stored, in_groups, joined, two_to_a_byte
from wootz.formats.schemes import Declared

WORD, SYMMETRIC_ZERO = 8, 8
LEAST_GROUP, USUAL_GROUP = 32, 128
ONES = 0x11111111  # GPTQ's first format takes them from its zero points.
EIGHTS = SYMMETRIC_ZERO * ONES - 2**32


def _group(layer: Stored, k: int, groups: int) -> int:
    fitting = [group for shift in range(k.bit_length() + 1) if -(-k // (group := LEAST_GROUP << shift)) == groups]
    if groups != 1 and not fitting:
        expected = f"one, or one for each {LEAST_GROUP}, {2 * LEAST_GROUP} or a greater power of two"
        raise ValueError(f"pack: {layer.name('scales')} has {groups} groups for {k} columns, expected {expected}")
    return 0 if groups == 1 else fitting[0]


def _refuse_act_order(layer: Stored, k: int, group: int) -> None:
    order = expect_shape("pack", layer.name("order"), layer.tensor("order", torch.int32, torch.int64), (k,))
    if is_readable(order) and (order != torch.arange(k, device=order.device) // (group or k)).any():
        raise ValueError(f"pack: {layer.name('order')} permutes the groups, and act-order is not supported")


def _from_gptq_v1(zeros: Tensor) -> Tensor:
    """Some readers take a stored 15 for 16. Others take it for 0, and differ on what it did to its neighbour."""
    if not is_readable(zeros):
        return zeros if zeros.is_meta else zeros + ONES
    if (zeros & zeros >> 1 & zeros >> 2 & zeros >> 3 & ONES).any():
        raise ValueError("pack: qzeros holds 15, which is ambiguous in GPTQ's first format: save the model as gptq_v2")
    return zeros + ONES


def with_zeros(part: Part) -> Part:
    if part.zeros is not None or part.scales is None:
        return part
    return part._replace(zeros=part.values.new_full((-(-part.n // WORD), part.scales.shape[1]), EIGHTS))


def without_zeros(part: Part) -> Part:
    """Of a symmetric scheme, whose files may have them all the same."""
    if part.zeros is not None and (part.zeros != EIGHTS).any():
        raise ValueError("pack: its zero points are not all 8, though the config says that they are symmetric")
    return part._replace(zeros=None)


class Int4(Private):
    code, dtypes, bits = 5, (torch.int32,), 4.3125
    names: tuple[str, ...] = ("int4",)
    block, per_element, free_groups = (WORD, LEAST_GROUP), (1, WORD), True
    order: Sequence[int] = range(WORD)  # Which row each nibble of a word has, where eight rows share one.

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        scales, transposed = layer.tensor("scales", *FLOATS), layer.name("values") == "qweight"
        if scales.dim() != 2:
            raise ValueError(f"pack: {layer.name('scales')} has shape {list(scales.shape)}, expected two dimensions")

        def oriented(tensor: Tensor) -> Tensor:
            return tensor.T if transposed else tensor

        def expect(role: str, *shape: int) -> Tensor:
            return oriented(
                expect_shape("pack", layer.name(role), layer.tensor(role), shape[:: -1 if transposed else 1])
            )

        n, k = (extent * each for extent, each in zip(oriented(values).shape, self.per_element, strict=True))
        if layer.has("shape"):
            k = int(expect_shape("pack", "weight_shape", layer.tensor("shape"), (2,))[1])
            expect("values", n, -(-k // WORD))
        group = _group(layer, k, groups := oriented(scales).shape[1])
        part = Part(self, k, oriented(values), expect("scales", n, groups), group=group)
        if layer.has("order"):
            _refuse_act_order(layer, k, group)
        if not layer.has("zeros"):
            return part
        layer.tensor("zeros", torch.int32)
        zeros, is_v1 = expect("zeros", -(-n // WORD), groups), layer.name("zeros") == "qzeros" and type(self) is Int4
        return part._replace(zeros=_from_gptq_v1(zeros) if is_v1 else zeros)

    def _rows_apart(self, words: Tensor) -> Tensor:
        """From [N / 8, columns] to a byte for each of [N, columns]."""
        return torch.stack([(words >> 4 * self.order.index(row)).byte() & 15 for row in range(WORD)], 1).flatten(0, 1)

    def _rows_together(self, nibbles: Tensor) -> Tensor:
        by_word = pad(nibbles, (0, 0, 0, -len(nibbles) % WORD)).unflatten(0, (-1, WORD))
        return torch.stack([by_word[:, row].int() << 4 * place for place, row in enumerate(self.order)]).sum(
            0, dtype=torch.int32
        )

    def _to_bytes(self, values: Tensor) -> Tensor:
        return values.contiguous().view(-1).view(torch.uint8).view(len(values), 4 * values.shape[1])

    def _to_words(self, codes: Tensor) -> Tensor:
        return two_to_a_byte(codes).view(-1).view(torch.int32).view(len(codes), codes.shape[1] // WORD)

    def quantize(self, values: Tensor, name: str, group: int = USUAL_GROUP, symmetric: bool = False) -> Part:
        """To the nearest of 16 steps that span each group and zero."""
        k, dtype = values.shape[1], torch.bfloat16 if values.dtype == torch.float32 else values.dtype
        groups = in_groups(values, group or max(k, 1))
        low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
        steps = high.maximum(-low) / 7.5 if symmetric else high / 15 - low / 15
        # Upwards, so that the steps still span it.
        scales = steps.to(dtype)
        scales = scales.where(scales > steps, scales.nextafter(scales.new_tensor(torch.inf)))
        zeros = torch.full_like(low, SYMMETRIC_ZERO) if symmetric else (-low / scales).round_()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(1)
        words = self._to_words(pad(codes[:, :k], (0, -k % WORD)))
        return Part(self, k, words, scales[..., 0], zeros=self._rows_together(zeros[..., 0].byte()), group=group)

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
        part = (AWQ if declared.layout == "awq" else self).quantize(values, "", declared.group, not declared.zeros)
        assert part.scales is not None and part.zeros is not None
        if declared.layout == "compressed-tensors":
            shape = torch.tensor(values.shape, device=values.device)
            stored = {"weight_packed": part.values, "weight_scale": part.scales, "weight_shape": shape}
            return stored | ({"weight_zero_point": part.zeros} if declared.zeros else {})
        stored = {
            "qweight": part.values,
            "scales": part.scales,
            "qzeros": part.zeros - ONES * (declared.layout == "gptq"),
        }
        order = torch.arange(part.k, dtype=torch.int32, device=values.device) // (part.group or part.k)
        return {name: own.T.contiguous() for name, own in stored.items()} | (
            {} if declared.layout == "awq" else {"g_idx": order}
        )

    def operands(self, parts: Sequence[Part], to: torch.device) -> dict[str, Tensor]:
        codes = joined([self._to_bytes(part.values.to(to))[:, : -(-part.k // 2)] for part in parts], to)
        scales = joined([part.scales.to(to, torch.float32) for part in parts if part.scales is not None], to)
        zeros = [self._rows_apart(part.zeros.to(to))[: part.n] for part in parts if part.zeros is not None]
        return {"codes": codes, "scales": scales} | ({"zeros": joined(zeros, to)} if zeros else {})


class Awq(Int4):
    """Its words of codes have eight rows, and not eight columns."""

    names, per_element, order = (), (WORD, 1), (0, 2, 4, 6, 1, 3, 5, 7)

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        is_own = layer.name("values") == "qweight" and layer.tensor("scales").shape[-1:] == (WORD * values.shape[1],)
        return super().read(layer, values) if is_own else None

    def _to_bytes(self, values: Tensor) -> Tensor:
        return two_to_a_byte(pad(self._rows_apart(values.contiguous()), (0, values.shape[1] % 2)))

    def _to_words(self, codes: Tensor) -> Tensor:
        return self._rows_together(codes)


AWQ = Awq()
