# cmake -DPROGRAM=FILE -P relocate.cmake makes a program look for its libraries in ../lib alone.
# An install rule would not do: it keeps the search path that conda's compiler adds.
file(RPATH_SET FILE "${PROGRAM}" NEW_RPATH "$ORIGIN/../lib")
