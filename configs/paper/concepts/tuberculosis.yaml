# Table 1, tuberculosis. The backbone stays as ImageNet left it, under a new head; train.finetune=true trains all of it.
model:
  name: vgg16.tv_in1k
