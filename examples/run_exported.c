// Runs any model that was exported under the default name, on whichever of its targets is best here.
//
//     pellucid export model.onnx --output exported
//     cc run_exported.c -Iexported -Lexported -lmodel -Wl,-rpath,'$ORIGIN/exported' -o run_exported
//     ./run_exported exported/model.weights FOLDER [SIZE...]
//
// The sizes are the fields of model_sizes, in order. Each input is read from FOLDER/NAME.bin, and each result is
// written there, as raw elements.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void stop(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static void check(const char* what, int status) {
  if (status != MODEL_OK) stop(what, model_status_text(status));
}

// Goes through the host's memory, since the tensor may lie on a GPU.
static void transfer(const model_model* model, const model_tensor* tensor, void* memory, const char* folder, int save) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.bin", folder, tensor->name);
  FILE* file = fopen(path, save ? "wb" : "rb");
  char* bytes = malloc(tensor->bytes + 1);
  if (!file || !bytes) stop(path, "cannot be opened");
  if (save) {
    check(tensor->name, model_copy(model, bytes, memory, tensor->bytes));
    if (fwrite(bytes, 1, tensor->bytes, file) != tensor->bytes) stop(path, "cannot be written");
  } else {
    if (fread(bytes, 1, tensor->bytes + 1, file) != tensor->bytes) stop(path, "has another size than the tensor");
    check(tensor->name, model_copy(model, memory, bytes, tensor->bytes));
  }
  free(bytes);
  if (fclose(file) != 0) stop(path, "cannot be written");
}

int main(int count, char** arguments) {
  enum { SIZES = sizeof(model_sizes) / sizeof(int64_t) };
  if (count != 3 + SIZES) stop("usage", "run_exported WEIGHTS FOLDER, and a number for each field of model_sizes");
  model_sizes sizes = {0};
  for (int i = 0; i < SIZES; i++) {
    const int64_t size = strtoll(arguments[3 + i], NULL, 10);
    memcpy((char*)&sizes + i * sizeof size, &size, sizeof size);
  }
  if (model_check(&sizes)) stop("sizes", model_check(&sizes));

  model_model* model;
  check(arguments[1], model_load(arguments[1], NULL, &model));
  model_tensor described[MODEL_TENSORS];
  void* tensors[MODEL_TENSORS];
  for (int i = 0; i < MODEL_TENSORS; i++) {
    check("describing", model_describe(&sizes, i, &described[i]));
    check(described[i].name, model_allocate(model, described[i].bytes, &tensors[i]));
    if (described[i].role != MODEL_ROLE_OUTPUT) transfer(model, &described[i], tensors[i], arguments[2], 0);
  }
  size_t workspace_bytes;
  void* workspace;
  check("the workspace", model_workspace_bytes(model, &sizes, &workspace_bytes));
  check("the workspace", model_allocate(model, workspace_bytes, &workspace));

  check("running", model_run(model, &sizes, tensors, workspace, workspace_bytes, NULL));

  for (int i = 0; i < MODEL_TENSORS; i++) {
    if (described[i].role != MODEL_ROLE_INPUT) transfer(model, &described[i], tensors[i], arguments[2], 1);
    model_release(model, tensors[i]);
  }
  puts(model_target(model));
  model_release(model, workspace);
  model_free(model);
  return 0;
}
