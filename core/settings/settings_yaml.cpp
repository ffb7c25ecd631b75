#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "core/base/error.h"
#include "core/settings/settings_document.h"
#include "core/settings/settings_value.h"

namespace wring {
namespace {

using Kind = SettingsValue::Kind;

// Aliases can make a short file endless, or vast.
constexpr int kMostValues = 1'000'000;

[[noreturn]] void refuse(SettingsValue& value, int line, const std::string& problem) {
  value.line = line;
  throw InputError("{}: {}", value.origin(), problem);
}

// yaml-cpp reads some of these as something else, and names the cause of none.
void reject_false_spaces(const std::string& text, SettingsValue& value) {
  constexpr std::string_view kNoBreakSpace = "\u00A0";
  const bool is_json = text.starts_with('{');
  std::istringstream lines(text);
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    const size_t content = line.find_first_not_of(" \t\r");
    if (content == std::string::npos || line[content] == '#') continue;
    if (!is_json && line.find('\t') < content) {
      refuse(value, number, "this line is indented with a tab, which YAML forbids; use spaces");
    }
    const size_t space = line.find(kNoBreakSpace);
    if (space < line.find_first_of("#'\"") &&
        (space == content || line[space - 1] == ':' || line[space - 1] == '-')) {
      refuse(
          value, number,
          "this line has a no-break space, as text pasted from a web page may; retype its spaces");
    }
  }
}

const char* syntax_remedy(const std::string& problem) {
  const auto mentions = [&](const char* word) { return problem.find(word) != std::string::npos; };
  if (mentions("alias") || mentions("anchor"))
    return "put quotes round text that starts with * or &";
  if (mentions("escape") || mentions("hex")) return "use single quotes round text with backslashes";
  if (mentions("flow")) return "close each [ and {, and put commas between their items";
  if (mentions("token")) return "remove the stray text, such as a ``` fence, or put it in quotes";
  if (mentions("scalar")) return "close each quote";
  return "check the indentation and the space after each colon, here and on the line above";
}

// Sees a text before any tree is made of it. yaml-cpp takes a stray comma at the top level for an
// endless run of empty documents, and calls nesting beyond its own limit a bad file.
class Precheck : public YAML::EventHandler {
 public:
  explicit Precheck(SettingsValue& value) : value_(value) {}

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(position_, mark.pos) == mark.pos) throw YAML::Exception(mark, "stray text");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t,
                const std::string&) override {}
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {
    descend(mark);
  }
  void OnSequenceEnd() override { --depth_; }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {
    descend(mark);
  }
  void OnMapEnd() override { --depth_; }

 private:
  void descend(const YAML::Mark& mark) {
    if (++depth_ <= kDeepestNesting) return;
    refuse(value_, mark.line + 1,
           fmt::format("lists and mappings nest deeper here than the limit of {} levels; check the "
                       "brackets and the indentation",
                       kDeepestNesting));
  }

  SettingsValue& value_;
  int position_ = -1;
  int depth_ = 0;
};

std::vector<YAML::Node> load_documents(const std::string& text, SettingsValue& value) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  Precheck precheck(value);
  while (parser.HandleNextDocument(precheck)) {
  }
  return YAML::LoadAll(text);
}

// Copies yaml-cpp's nodes, with aliases and merge keys resolved.
class TreeBuilder {
 public:
  void build(const YAML::Node& node, SettingsValue& value, int depth) {
    if (depth > kDeepestNesting) {
      refuse(value, value.line,
             fmt::format(
                 "this nests deeper than the limit of {} levels; an alias must not contain itself",
                 kDeepestNesting));
    }
    count(node, value);
    const std::string& tag = node.Tag();
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
      refuse(value, value.line,
             fmt::format("unknown tag '{}'; put quotes round it if it is text", tag));
    }
    if (node.IsNull()) return;
    note_use(node, &value);
    if (node.IsScalar()) {
      value.kind = Kind::kScalar;
      value.scalar = node.Scalar();
      value.quoted = tag == "!" || tag.ends_with(":str");
    } else if (node.IsSequence()) {
      value.kind = Kind::kList;
      for (const YAML::Node& item : node) {
        SettingsValue& child = value.add(std::to_string(value.children.size()));
        child.line = item.Mark().line + 1;
        build(item, child, depth + 1);
      }
    } else {
      value.kind = Kind::kMapping;
      add_entries(node, value, depth);
    }
  }

 private:
  void count(const YAML::Node& node, SettingsValue& value) {
    bytes_ += node.IsScalar() ? node.Scalar().size() : 0;
    if (++values_ <= kMostValues && bytes_ <= kMostRecipeBytes) return;
    refuse(
        value, value.line,
        fmt::format(
            "with its aliases written out, the recipe is over the limit of {} keys and values, or "
            "of {} MiB; repeat less, and keep data in files of its own",
            kMostValues, kMostRecipeBytes >> 20U));
  }

  // An alias is the very node that it refers to, so it starts at the same place.
  void note_use(const YAML::Node& node, SettingsValue* value) {
    const auto [first, is_new] = first_uses_.try_emplace({node.Mark().pos, node.Type()}, value);
    if (!is_new && first->second != nullptr) first->second->aliased = true;
  }

  // Keys that `value` has already win, as YAML's merge key demands.
  void add_entries(const YAML::Node& mapping, SettingsValue& value, int depth) {
    std::map<std::string, int> lines;
    std::set<std::string> earlier;
    for (const SettingsValue& child : value.children) earlier.insert(child.key);
    std::vector<YAML::Node> merged;
    for (const auto& entry : mapping) {
      const int line = entry.first.Mark().line + 1;
      if (!entry.first.IsScalar())
        refuse(value, line, "a key must be plain text; put it in quotes");
      count(entry.first, value);
      const std::string& key = entry.first.Scalar();
      if (key == "<<") {
        merged.push_back(entry.second);
      } else if (const auto [first, is_new] = lines.try_emplace(key, line); !is_new) {
        refuse(value, line,
               fmt::format("the key '{}' is given twice, first on line {}; keep one", key,
                           first->second));
      } else if (!earlier.contains(key)) {
        SettingsValue& child = value.add(key);
        child.line = line;
        build(entry.second, child, depth + 1);
      }
    }
    for (const YAML::Node& source : merged) merge(source, value, depth + 1);
  }

  void merge(const YAML::Node& source, SettingsValue& value, int depth) {
    count(source, value);
    if (depth > kDeepestNesting || !(source.IsMap() || source.IsSequence())) {
      refuse(value, source.Mark().line + 1, "<< takes the alias of another mapping: `<<: *name`");
    }
    note_use(source, nullptr);
    if (source.IsMap()) {
      add_entries(source, value, depth);
    } else {
      for (const YAML::Node& item : source) merge(item, value, depth + 1);
    }
  }

  std::map<std::pair<int, YAML::NodeType::value>, SettingsValue*> first_uses_;
  int values_ = 0;
  size_t bytes_ = 0;
};

}  // namespace

void parse_yaml(const std::string& text, SettingsValue& value) {
  reject_false_spaces(text, value);
  std::vector<YAML::Node> documents;
  try {
    documents = load_documents(text, value);
  } catch (const YAML::Exception& error) {
    refuse(value, error.mark.line + 1,
           fmt::format("this is not valid YAML ({}); {}", error.msg, syntax_remedy(error.msg)));
  }

  value.kind = Kind::kNull;
  value.children.clear();
  for (const YAML::Node& document : documents) {
    if (document.IsNull()) continue;
    if (value.kind != Kind::kNull) {
      refuse(value, document.Mark().line + 1,
             "a second YAML document starts here; remove the --- above, or the extra indentation "
             "of the first line");
    }
    TreeBuilder().build(document, value, 0);
  }
}

}  // namespace wring
