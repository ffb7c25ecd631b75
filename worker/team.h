#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace wring {

class Communicator;

// The ranks of a job. Every rank must make the same collective calls in the same order, from the
// thread that made the team.
//
// Inside guard(), a rank that throws stops the others at their next collective, so code may throw
// anywhere, on any rank, and no rank hangs.
class Team {
 public:
  // The ranks that mpirun or srun started; or, with no launcher, this process alone, without MPI.
  static std::unique_ptr<Team> join();

  explicit Team(std::unique_ptr<Communicator> communicator);
  ~Team();

  int rank() const;
  int size() const;
  bool is_coordinator() const { return rank() == 0; }

  // Runs `work` on every rank. If it throws on any, every rank then throws the same InputError or
  // Error, which names the rank if the failure was that rank's own.
  void guard(const std::function<void()>& work);

  // Collectives.
  void sum(std::span<int64_t> values);
  void max(std::span<int64_t> values);
  std::string broadcast(std::string bytes);  // from rank 0
  std::vector<std::string> all_gather(const std::string& bytes);
  void barrier();
  // This rank's share of the cores that it may use, among the ranks on its host; at least 1.
  int share_of_cores();

 private:
  std::unique_ptr<Communicator> communicator_;
};

std::string mpi_library_version();

}  // namespace wring
