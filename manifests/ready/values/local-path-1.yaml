helperImage:
  tag: "1.37"
storageClass:
  defaultClass: true
