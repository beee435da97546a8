apiVersion: v2
name: outrigger
description: A virtual kubelet on which pods behave as on a real one
type: application
version: 0.1.0
appVersion: 0.1.0
