//go:build e2e

// Package install_test follows the manual: the manifests, the releases and the README.
package install_test

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(framework.Root(t), path))
	framework.Must(t, err)
	return string(data)
}

// codeBlock returns the first code block in this language under a heading of a page.
func codeBlock(t *testing.T, page, heading, language string) string {
	t.Helper()
	return framework.CodeUnder(t, page, heading, language)[0]
}

// script is a shell script that runs in dir, with kubectl on its PATH, and stops at its first failure.
func script(t *testing.T, dir, text string, env ...string) framework.Command {
	path := "PATH=" + filepath.Dir(framework.Tool(t, "kubectl", "")) + ":" + os.Getenv("PATH")
	return framework.Command{
		Name: "script", Path: "/bin/bash", Args: []string{"-euc", `cd "$0"` + "\n" + text, dir},
		Env: append([]string{path, "KUBECACHEDIR=" + framework.TempDir(t)}, env...),
	}
}

func shell(t *testing.T, dir, text string, env ...string) string {
	t.Helper()
	out, err := framework.Run(script(t, dir, text, env...), "")
	framework.Must(t, err)
	return out
}

type manifests []*unstructured.Unstructured

func parse(t *testing.T, text string) (objects manifests) {
	t.Helper()
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		object := &unstructured.Unstructured{}
		if err := decoder.Decode(object); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatal(err)
		}
		objects = append(objects, object)
	}
}

func kustomize(t *testing.T, dir string) manifests {
	t.Helper()
	return parse(t, shell(t, dir, "kubectl kustomize ."))
}

func (m manifests) text(t *testing.T) string {
	var out bytes.Buffer
	for _, object := range m {
		framework.Must(t, unstructured.UnstructuredJSONScheme.Encode(object, &out))
	}
	return out.String()
}

func find[T any](t *testing.T, objects manifests, kind string) *T {
	t.Helper()
	for _, object := range objects {
		if object.GetKind() == kind {
			typed := new(T)
			framework.Must(t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed))
			return typed
		}
	}
	t.Fatalf("there is no %s", kind)
	return nil
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
