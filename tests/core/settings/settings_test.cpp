#include <gmock/gmock.h>

#include <cstdlib>

#include "core/base/error.h"
#include "core/settings/key_table.h"
#include "core/settings/settings_document.h"

namespace wring {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Key& sample_key() {
  static const KeyTable kSplit{"Split",
                               {{"path", takes::path()}, {"limit", takes::whole(1, 5000), 7}}};
  static const KeyTable kStep{"Step",
                              {{"name", takes::text()},
                               {"exclude", takes::list_of(takes::text())},
                               {"method", takes::one_of({"kl", "mse"}), "kl"},
                               {"signed", takes::flag(), false},
                               {"exclude_after", takes::text()}}};
  static const KeyTable kData{"Data", {{"eval", takes::mapping({kSplit}, "path")}}};
  static const KeyTable kTop{
      "Top",
      {{"model", takes::path()},
       {"scale", takes::real(0, 1), 1.0 / 3},
       {"data", takes::mapping({kData})},
       {"steps", takes::list_of(takes::one_key_of({}) | takes::by_name(takes::mapping({kStep})))}}};
  static const Key kSample{"", takes::mapping({kTop})};
  return kSample;
}

// Reads keys of each type, in the shape of a recipe.
void read_sample(const Settings& top) {
  top.declare(sample_key());
  top["model"].path();
  top["scale"].real();
  top["data"]["eval"].expanded()["path"].path("eval.npz");
  top["data"]["eval"]["limit"].integer();
  for (const Settings& item : top["steps"].items()) {
    const Settings step = item[item.expanded().keys().front()];
    if (step["name"].present()) step["name"].text();
    step["exclude"].texts();
    step["method"].choice();
    step["signed"].flag();
    if (step["exclude_after"].present()) step["exclude_after"].text();
  }
}

std::string filled_in(const std::string& text, const std::vector<std::string>& overrides = {}) {
  SettingsDocument document(text, "r.yaml", "/recipes");
  for (const std::string& assignment : overrides) document.set(assignment, "/here");
  document.read(read_sample);
  return document.filled_in();
}

std::string error_of(const std::string& text, const std::vector<std::string>& overrides = {}) {
  try {
    return "no error: " + filled_in(text, overrides);
  } catch (const InputError& error) {
    return error.what();
  }
}

TEST(Settings, FillsInDefaultsAndAbsolutePaths) {
  EXPECT_EQ(filled_in("model: ./a/m.onnx\nsteps: [quantize]"),
            "model: /recipes/a/m.onnx\n"
            "steps:\n  - quantize:\n      exclude: []\n      method: kl\n      signed: false\n"
            "scale: 0.3333333333333333\n"
            "data:\n  eval:\n    path: /recipes/eval.npz\n    limit: 7\n");
}

TEST(Settings, TheFilledInRecipeKeepsAwkwardText) {
  const std::string text = R"(
model: "a #b: c.onnx"
steps: [{quantize: {exclude: ["*x", "null", "~", "", "[0]", "a, b", 'q"', " é "]}}])";
  std::vector<std::string> patterns;
  SettingsDocument(filled_in(text), "filled.yaml", "/elsewhere").read([&](const Settings& top) {
    read_sample(top);
    EXPECT_EQ(top["model"].path(), "/recipes/a #b: c.onnx");
    EXPECT_EQ(top["scale"].real(), 1.0 / 3);
    patterns = top["steps"].items()[0]["quantize"]["exclude"].texts();
  });
  EXPECT_THAT(patterns, ElementsAre("*x", "null", "~", "", "[0]", "a, b", "q\"", " é "));
}

TEST(Settings, ReadsARecipeHoweverItWasSaved) {
  const std::string clean = filled_in("model: m\nsteps:\n  - quantize: {}\n");
  for (const char* text : {
           "\xEF\xBB\xBFmodel: m\r\nsteps:\r\n  - quantize:\r\n",
           "---\nmodel:\tm  # comment\n\t\nsteps:\n- quantize\n---\n",
           "model: 'm'\nsteps: [quantize]\n...\n",
           "{\n\t\"model\": \"m\",\n\t\"steps\": [{\"quantize\": {}}]\n}",
       }) {
    EXPECT_EQ(filled_in(text), clean) << text;
  }
}

TEST(Settings, ReadsAKeyOnlyAsItIsDeclared) {
  SettingsDocument("{}", "r.yaml", "/").read([](const Settings& top) {
    top.declare(sample_key());
    EXPECT_EQ(top["scale"].real(), 1.0 / 3);
    EXPECT_EQ(top["scale"].real(0.25), 0.25);
    EXPECT_THROW(top["scale"].integer(), std::logic_error);
    EXPECT_THROW(top["undeclared"].text(), std::logic_error);
  });
}

TEST(Settings, ReadsNumbersFlagsAndPathsAsPeopleTypeThem) {
  const Key any{"", takes::by_name(takes::real(0, 1) | takes::whole(0, 1000) | takes::flag() |
                                   takes::path())};
  SettingsDocument("{a: 1e-3, b: 1/255, c: 1e3, d: yes, e: False, f: ~/m, g: ../m, h: '1', i: y}",
                   "r.yaml", "/recipes/int8")
      .read([&](const Settings& top) {
        top.declare(any);
        EXPECT_EQ(top["a"].real(), 0.001);
        EXPECT_EQ(top["b"].real(), 1.0 / 255);
        EXPECT_EQ(top["c"].integer(), 1000);
        EXPECT_TRUE(top["d"].flag());
        EXPECT_FALSE(top["e"].flag());
        EXPECT_EQ(top["f"].path(), std::filesystem::path(std::getenv("HOME")) / "m");
        EXPECT_EQ(top["g"].path(), "/recipes/m");
        EXPECT_FALSE(top["h"].is_number());
        EXPECT_FALSE(top["i"].is_flag());
      });
}

TEST(Settings, ResolvesAnchorsAndMergeKeys) {
  EXPECT_EQ(filled_in("model: m\nshared: &s {method: mse, signed: true}\n"
                      "steps: [{a: {<<: *s, signed: false}}, {b: *s}]",
                      {"steps.b.method=kl"}),
            filled_in("model: m\nsteps: [{a: {signed: no, method: mse}}, "
                      "{b: {method: kl, signed: yes}}]"));
}

TEST(Settings, SetAddressesAStepByKindNameOrIndex) {
  const std::string text = "model: m\nsteps: [prune, {quantize: {name: x}}, {quantize: {name: y}}]";
  const std::string last = filled_in(
      "model: m\nsteps: [prune, {quantize: {name: x}}, {quantize: {name: y, method: mse}}]");
  for (const char* key : {"steps.y", "steps.2", "steps[2]", "steps.2.quantize"}) {
    EXPECT_EQ(filled_in(text, {std::string(key) + ".method=mse"}), last) << key;
  }
  EXPECT_THAT(filled_in(text, {"steps.prune.exclude=[a, b]"}), HasSubstr("exclude: [a, b]"));
  EXPECT_THAT(error_of(text, {"steps.quantize.method=mse"}), HasSubstr("has 2 quantize steps"));
  EXPECT_THAT(error_of(text, {"steps.prun.method=mse"}), HasSubstr("did you mean 'prune'?"));
}

TEST(Settings, SetMakesMappingsAndReachesIntoShorthands) {
  EXPECT_THAT(filled_in("model: m", {"data.eval.path=v"}), HasSubstr("path: /here/v"));
  EXPECT_THAT(filled_in("model: m\ndata: {eval: v}", {"data.eval.limit=3"}),
              HasSubstr("limit: 3\n    path: /recipes/v"));
  EXPECT_EQ(filled_in("model: m\nscale: 1", {"scale="}), filled_in("model: m"));
  EXPECT_EQ(error_of("model: m", {"scale=2"}),
            "--set scale=2: scale: expected a number from 0 to 1, but got '2'");
  EXPECT_THAT(error_of("model: m", {"model.size=2"}), HasSubstr("unknown key 'size' under model"));
  EXPECT_THAT(error_of("model: m", {"scale"}), HasSubstr("expected KEY=VALUE"));
}

TEST(Settings, NamesTheLineTheCauseAndTheRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "r.yaml: model: this is required, but missing"},
      {"scale: 1\nmodle: m",
       "r.yaml:2: unknown key 'modle' at the top level; did you mean 'model'?"},
      {"model: m\nsteps:\n- q: {metod: kl}", "r.yaml:3: unknown key 'metod' under steps.q; did"},
      {"model: m\nlimit: 3",
       "r.yaml:2: unknown key 'limit' at the top level; it belongs under data.eval"},
      {"model: m\ndata:\n  scale: 1", "it belongs at the top level"},
      {"model: m\ndata:\n  0: 1", "a number picks an item of a list"},
      {"model: m\ndata: {eval: {limit:3}}", "with a space after the colon"},
      {"model: m\nscale: 1\nmodel: n", "r.yaml:3: the key 'model' is given twice, first on line 1"},
      {"model: m\ndata:\n\teval: v", "r.yaml:3: this line is indented with a tab"},
      {"scale: 1\nmodel:\u00A0m", "r.yaml:2: this line has a no-break space"},
      {"```yaml\nmodel: m\n```", "such as a ``` fence"},
      {"model: m\n---\nmodel: n", "r.yaml:3: a second YAML document"},
      {"model: m\nsteps: [{q: {exclude: [*x]}}]", "put quotes round text that starts with *"},
      {"model: m\nsteps: &s [*s]", "an alias must not contain itself"},
      {"model: m\ndata: &d {<<: *d}", "<< takes the alias of another mapping"},
      {"model: !env m", "unknown tag '!env'"},
      {"model: [m]", "expected a path, but got a list"},
      {"model: m\nscale: nan", "expected a number from 0 to 1"},
      {"model: m\nscale: 0,5", "but got '0,5'"},
      {"model: m\ndata: {eval: {limit: 2.5}}", "expected a whole number from 1 to 5000"},
      {"model: m\nsteps: [{q: {method: KL}}]", "did you mean 'kl'?"},
      {"model: m\nsteps: [{q: {signed: maybe}}]", "expected true or false"},
      {"{model: m},", "r.yaml:1: this is not valid YAML"},
      // The key that was not reached is good, though it resembles one that is absent.
      {"model: m\nsteps: [{q: {method: x, exclude_after: t}}]",
       "steps.q.method: unknown value 'x'"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(error_of(text), HasSubstr(message)) << text;
}

}  // namespace
}  // namespace wring
