# So that an overlay's `images` renames the sandboxes' image as well as the server's.
images:
  - kind: ConfigMap
    path: data/sandbox-image
