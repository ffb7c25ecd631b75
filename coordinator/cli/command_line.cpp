#include <CLI/CLI.hpp>
#include <cstdio>

#include "coordinator/bench/matrix.h"
#include "coordinator/checkpoint/interrupt.h"
#include "coordinator/commands.h"
#include "coordinator/job/inputs.h"
#include "coordinator/logging.h"
#include "coordinator/recipe/recipe.h"
#include "coordinator/recipe/recipe_keys.h"
#include "core/base/error.h"
#include "core/base/printable.h"
#include "core/base/text.h"
#include "core/files/model_file.h"
#include "core/files/onnx.h"
#include "core/settings/key_reference.h"
#include "core/tensor/cuda/gpu.h"
#include "core/tensor/device.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

constexpr const char* kModelHelp =
    "An ONNX or GGUF file; a Hugging Face folder, or a name in its cache; or a Paddle program, "
    "prefix or folder";

struct Arguments {
  std::string command;  // empty for --help and --version, which only print `text`
  std::string text;
  RecipeArguments recipe;
  bool only_checks = false;
  bool wants_markdown = false;
  std::string model;
  std::string params;
  std::string data;
  std::string output_model;
  std::string output_params;
  std::string input_arrays;
  std::string output_arrays;
  std::string device = "auto";
};

std::string describe_version() {
  const std::string cuda = describe_cuda();
  return fmt::format("wring {}\ndevices: cpu ({}){}\nONNX {}\n{}", WRING_VERSION, describe_cpu(),
                     cuda.empty() ? "" : ", cuda (" + cuda + ")", onnx_library_version(),
                     mpi_library_version());
}

void add_recipe_options(CLI::App& command, RecipeArguments& recipe, const char* file = "RECIPE") {
  command.add_option(file, recipe.file, "A YAML file")->required();
  command.add_option("--set", recipe.overrides, "Override a key: steps.quantize.calibrator=mse")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false)
      ->take_all();
  command.add_option("--output", recipe.output, "Override the output folder")->type_name("DIR");
  command.add_flag("--fresh", recipe.is_fresh,
                   "Start from the beginning, whatever the output folder holds");
}

void add_model_options(CLI::App& command, const std::string& name, Arguments& arguments) {
  command.add_option(name, arguments.model, kModelHelp)->required();
  command.add_option("--params", arguments.params, "Paddle's parameters, if named unusually")
      ->type_name("FILE");
}

void add_commands(CLI::App& app, Arguments& arguments) {
  CLI::App& init = *app.add_subcommand("init", "Print a recipe to start from");
  init.add_option("MODEL", arguments.model, kModelHelp)->required();
  init.add_option("DATA", arguments.data, "A file or folder of images, sounds, text or arrays");

  add_recipe_options(*app.add_subcommand("run", "Compress, evaluate and report"), arguments.recipe);
  add_recipe_options(*app.add_subcommand("check", "Check recipe, model and data; print the plan"),
                     arguments.recipe);

  CLI::App& bench =
      *app.add_subcommand("bench", "Run models by recipes as one job; tabulate the results");
  add_recipe_options(bench, arguments.recipe, "MATRIX");
  bench.add_flag("--check", arguments.only_checks, "Check every case, and run none");

  CLI::App& inspect = *app.add_subcommand("inspect", "Show a model's inputs, operators and sizes");
  add_model_options(inspect, "MODEL", arguments);

  CLI::App& predict = *app.add_subcommand("predict", "Run a model once");
  add_model_options(predict, "MODEL", arguments);
  predict.add_option("IN", arguments.input_arrays, "An .npz, keyed by input name")->required();
  predict.add_option("OUT", arguments.output_arrays, "The .npz to write")->required();
  predict.add_option("--device", arguments.device, "Where to run it")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();

  CLI::App& convert =
      *app.add_subcommand("convert", "Write a model as ONNX, GGUF or Paddle's, without loss");
  add_model_options(convert, "IN", arguments);
  convert
      .add_option("OUT", arguments.output_model,
                  "An .onnx or .gguf file, or a Paddle program, prefix or folder")
      ->required();
  convert.add_option("--output-params", arguments.output_params, "Where Paddle's parameters go")
      ->type_name("FILE");
  app.add_subcommand("schema", "Print the JSON Schema of recipes, for editors")
      ->add_flag("--markdown", arguments.wants_markdown, "Print the manual's page of keys instead");
}

[[noreturn]] void reject_command(CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  const std::vector<std::string> words = app.remaining();
  if (words.empty()) throw InputError("give a command: {}; see `wring --help`", join(names));
  throw InputError("unknown command '{}'; {}", words.front(), suggest(words.front(), names));
}

Arguments parse_arguments(int argc, const char* const* argv) {
  CLI::App app("Compresses a trained model, on as many MPI ranks as it is given.", "wring");
  app.footer(
      "Exit status: 0 done, 1 failure while running, 2 bad input, 3 a gate was missed,\n"
      "75 interrupted and checkpointed.");
  app.set_version_flag("--version", describe_version, "Print the version, devices and libraries");
  app.require_subcommand(1);
  Arguments arguments;
  add_commands(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.text = std::string(version.what()) + "\n"};
  } catch (const CLI::ParseError& error) {
    if (app.get_subcommands().empty()) reject_command(app);
    throw InputError("{}; see `wring {} --help`", error.what(),
                     app.get_subcommands().front()->get_name());
  }
  arguments.command = app.get_subcommands().front()->get_name();
  return arguments;
}

std::string page_of_keys() {
  return "# Keys\n\n"
         "Every key of a [recipe](recipes.md) and of a "
         "[matrix](results.md#comparing-many-recipes). A flag is `true` or "
         "`false`.\n"
         "A key with no default is unset, or an empty list.\n\n"
         "This page is made from the tables that wring reads recipes by. After changing one, run\n"
         "`build/wring schema --markdown > docs/keys.md`.\n" +
         markdown_reference(recipe_key().type | matrix_key().type);
}

ExitStatus dispatch(Team& team, const Arguments& arguments) {
  if (arguments.command == "run") return run_recipe(team, arguments.recipe);
  const auto model = [&] {
    return locate_named_model(arguments.model, arguments.model, arguments.params);
  };
  if (arguments.command == "bench") {
    return (arguments.only_checks ? check_matrix : run_matrix)(team, arguments.recipe);
  }
  if (arguments.command == "check") {
    check_recipe(team, arguments.recipe);
  } else if (arguments.command == "predict") {
    const int threads = team.share_of_cores();
    if (team.is_coordinator()) {
      predict(model(), arguments.input_arrays, arguments.output_arrays, arguments.device, threads);
    }
  } else if (arguments.command == "convert") {
    if (team.is_coordinator()) convert(model(), arguments.output_model, arguments.output_params);
  } else if (arguments.command == "init") {
    if (team.is_coordinator()) print_first_recipe(arguments.model, arguments.data);
  } else if (arguments.command == "schema") {
    if (team.is_coordinator()) {
      print_output(arguments.wants_markdown ? page_of_keys() : json_schema(recipe_key().type));
    }
  } else if (team.is_coordinator()) {
    print_output(arguments.command == "inspect" ? describe_model(model()) : arguments.text);
  }
  return ExitStatus::kDone;
}

}  // namespace

ExitStatus run_command_line(int argc, const char* const* argv) {
  defer_interrupts();
  // It outlives the error message: mpirun stops every rank once one has left with a bad status.
  std::unique_ptr<Team> team;
  try {
    team = Team::join();
    explain_lost_mappings();
    start_logging(team->is_coordinator());
    ExitStatus status = ExitStatus::kDone;
    team->guard([&] {
      status = dispatch(*team, parse_arguments(argc, argv));
      if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
    });
    return status;
  } catch (const std::exception& error) {
    if (!team || team->is_coordinator()) {
      std::fprintf(stderr, "error: %s\n", printable(error.what()).c_str());
    }
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    return is_bad_input ? ExitStatus::kBadInput : ExitStatus::kFailed;
  }
}

}  // namespace wring
