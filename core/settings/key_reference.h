#pragma once

#include <string>

#include "core/settings/key_table.h"

// Declared keys, written out for editors and for people.
namespace wring {

// The JSON Schema of a document whose top level is the mapping `top`.
std::string json_schema(const KeyType& top);

// A section of Markdown for each table that can be reached from `top`.
std::string markdown_reference(const KeyType& top);

}  // namespace wring
