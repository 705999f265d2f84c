#!/usr/bin/env bash
# Regenerates all code that is derived from the types in pkg/apis.
set -euo pipefail
cd "$(dirname "$0")/.."

module=$(go list -m)
internal=$module/pkg/apis/peering
versioned=$internal/v1alpha1
generated=$module/pkg/generated
meta=k8s.io/apimachinery/pkg

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

find pkg/apis \( -name 'zz_generated.*' -o -name 'generated.*' \) -delete
rm -rf pkg/generated

go tool deepcopy-gen --output-file zz_generated.deepcopy.go "$internal" "$versioned"
go tool defaulter-gen --output-file zz_generated.defaults.go "$versioned"
go tool conversion-gen --output-file zz_generated.conversion.go "$versioned"

# go-to-protobuf finds files by import path and its helpers on PATH.
mkdir -p "$scratch/bin" "$scratch/src/$(dirname "$module")" "$scratch/src/k8s.io" "$scratch/src/github.com/gogo"
ln -s "$PWD" "$scratch/src/$module"
for dependency in k8s.io/apimachinery github.com/gogo/protobuf; do
  go mod download "$dependency"
  ln -s "$(go list -m -f '{{.Dir}}' "$dependency")" "$scratch/src/$dependency"
done
ln -s "$(go tool -n protoc-gen-gogo)" "$scratch/bin/protoc-gen-gogo"
ln -s "$(go tool -n goimports)" "$scratch/bin/goimports"
ln -s "$(hack/tool.sh protoc)" "$scratch/bin/protoc"
PATH=$scratch/bin:$(go env GOROOT)/bin:$PATH go tool go-to-protobuf \
  --output-dir "$scratch/src" --proto-import "$scratch/src/github.com/gogo/protobuf/protobuf" \
  --apimachinery-packages "-$meta/util/intstr,-$meta/api/resource,-$meta/runtime/schema,-$meta/runtime,-$meta/apis/meta/v1" \
  --packages "$versioned"

shared=("$meta/apis/meta/v1" "$meta/runtime" "$meta/version" "$meta/api/resource" "$meta/util/intstr")
go tool openapi-gen --output-file zz_generated.openapi.go --output-model-name-file zz_generated.model_name.go \
  --output-dir pkg/generated/openapi --output-pkg "$generated/openapi" --report-filename "$scratch/violations" \
  "${shared[@]/#/--readonly-pkg=}" "${shared[@]}" "$versioned"
# Ignore a false positive: the rule names_match reads plural initialisms, such as "APIs", as several words.
if grep "$module" "$scratch/violations" | grep -v 'names_match,.*,\(APIs\|CIDRs\|URLs\)$'; then
  echo "The types break the API conventions above." >&2
  exit 1
fi

# applyconfiguration-gen looks up a type's schema by its import path, so the model package in v1alpha1/doc.go
# must match that path.
go tool applyconfiguration-gen --output-dir pkg/generated/applyconfiguration \
  --output-pkg "$generated/applyconfiguration" --openapi-schema <(go run ./hack/openapi-schema) "$versioned"
go tool client-gen --output-dir pkg/generated --output-pkg "$generated" --clientset-name clientset \
  --apply-configuration-package "$generated/applyconfiguration" \
  --input-base "$module/pkg/apis" --input peering/v1alpha1 --prefers-protobuf
go tool lister-gen --output-dir pkg/generated/listers --output-pkg "$generated/listers" "$versioned"
go tool informer-gen --output-dir pkg/generated/informers --output-pkg "$generated/informers" --single-directory \
  --versioned-clientset-package "$generated/clientset" --listers-package "$generated/listers" "$versioned"
