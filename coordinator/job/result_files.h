#pragma once

#include "coordinator/job/inputs.h"
#include "coordinator/output/output_folder.h"
#include "coordinator/recipe/recipe.h"
#include "coordinator/report/report.h"

// The files of one recipe's result: which they will be, and their writing.
namespace wring {

// `planned` has the structure that the last step will give the model.
PlannedFiles plan_result_files(const Recipe& recipe, const std::vector<StepPlan>& plans,
                               const Model& planned);

// As check_output_folder, with the checkpoints. `models` are the files of those that the job reads.
void check_result_files(const Recipe& recipe, const PlannedFiles& files, Paths models);

// Adds the reports to the staged model, and publishes them. A run that failed never displaces an
// earlier result: its own goes to a folder among the checkpoints, which `report` then names.
void publish_result(const OutputFolder& folder, const Recipe& recipe, const Paths& inputs,
                    Report& report);

}  // namespace wring
