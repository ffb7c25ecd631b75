#pragma once

#include "core/graph/graph.h"

// A mask holds chosen elements of a constant at exactly zero, until it is lifted.
//
// The zeros are in the constant itself, and the graph has no node for a mask, so code that only
// reads, renames, rescales, transposes, slices or rounds weights need not know of them. Code that
// can turn a zero into another value (an optimizer, a solver) asks find_masks() first, and leaves
// those elements at zero. Whoever replaces a layer gives the new node the old one's name.
namespace wring {

// By constant: bool host tensors of its shape, false where it is held at zero. The mask of a weight
// that was rearranged since it was masked is wherever that weight is now zero.
NamedTensors find_masks(const Model& model);

// Zeroes each named constant, in any graph, where its bool tensor, which is broadcast, is false.
// What was masked stays so, and the first backup is kept. Every reader of a constant sees the
// zeros. To undo an edit's damage: `masks = find_masks(model); edit(model); add_masks(model,
// masks)`.
void add_masks(Model& model, const NamedTensors& masks);

// Gives the masked elements the values that they had when first masked, and lifts all masks. Other
// elements keep what they have learned since. Throws InputError if a masked layer has since been
// quantized, folded or cut. To lift the masks and keep the zeros, clear Model::masks.
void restore_masked(Model& model);

// `values` with zeros where `keep` is false.
Tensor masked(const Tensor& values, const Tensor& keep);

}  // namespace wring
